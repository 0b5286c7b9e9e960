"""Sets up `.venv` for the other scripts. Run it alone to get the development tools and nothing else."""

import hashlib
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
PYTHON = VENV / "bin" / "python"


def set_up(development: bool) -> None:
    """Installs the checkout, unless that was already done for this `pyproject.toml` in this place."""
    if sys.version_info < (3, 11):  # noqa: UP036 (this runs before anything else can check)
        sys.exit("batchgen needs Python 3.11 or newer.")
    stamp = VENV / "installed.txt"
    project = hashlib.sha256(bytes(ROOT) + (ROOT / "pyproject.toml").read_bytes()).hexdigest()
    wanted = f"{project} development" if development else project
    if PYTHON.exists() and stamp.exists() and stamp.read_text().startswith(wanted):
        return

    print(f"Installing into {VENV}. The first time takes a few minutes.", file=sys.stderr)
    _run(sys.executable, "-m", "venv", VENV)
    # Most of torch and transformers is never imported, so compiling all of it would only cost time.
    _run(PYTHON, "-m", "pip", "install", "--no-compile", "--editable", ".[dev]" if development else ".")
    stamp.write_text(wanted)


def _run(*command: object) -> None:
    if code := subprocess.call([str(word) for word in command], cwd=ROOT, stdout=sys.stderr):
        sys.exit(code)


if __name__ == "__main__":
    set_up(development=True)
