"""Arrow imports pandas wherever it finds it, which takes longer than the rest of a run with nothing to do."""

import sys
from typing import Any


class _Refusal:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        if name == "pandas":
            raise ModuleNotFoundError("batchgen's command line does without pandas", name=name)


def hide_pandas() -> None:
    sys.meta_path.insert(0, _Refusal())


def is_pandas_hidden() -> bool:
    return any(isinstance(finder, _Refusal) for finder in sys.meta_path)
