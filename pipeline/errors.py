"""Failures that are told to the user as a message and an exit code, never as a traceback."""


class BatchgenError(Exception):
    """The job failed. The message says what happened and what to do."""

    exit_code = 1


class UsageError(BatchgenError):
    """The command is wrong, or its settings differ from those of the run being resumed."""

    exit_code = 2


class RunAgainLater(BatchgenError):
    """The job stopped early, or another live run holds its work. The same command will go on with it."""

    exit_code = 75  # EX_TEMPFAIL of sysexits.h


class RowError(ValueError):
    """What is wrong with one row, in words that say what to do. The job goes on."""
