"""Trains a draft head on a run, saves it, and reports its acceptance."""

import contextlib
import json
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from batchgen.engine.runner.runner import device_errors
from batchgen.engine.speculation.layouts import save_head
from batchgen.engine.start import choose_device
from batchgen.engine.training.target import PADDING, Example, Target
from batchgen.engine.training.train import train_head
from batchgen.jobs.past_run import PastRun
from batchgen.pipeline.errors import BatchgenError, UsageError
from batchgen.pipeline.locations import describe


def train_on_run(run: PastRun, draft: str, seconds: float, device: str, say: Callable[[str], None]) -> None:
    with _writing(draft):
        folder = _prepare_folder(draft, run)
    model = run.plan.model
    with device_errors(remedy="use a larger one"):
        target = Target(run.plan.engine, choose_device(device))
        examples = [Example(*text) for text in run.texts(target.room_for_tokens(), PADDING)]
        trained = train_head(target, model.name, model.config, examples, seconds, say)
    with _writing(draft):
        save_head(trained.head, trained.config, folder)

    found = trained.acceptance
    say(f"On {found.rows:,} held-out results, with the head alone:")
    say("  draft number   " + "".join(f"{number:>7}" for number in range(1, len(found.by_position) + 1)))
    say("  accepted       " + "".join(f"{share:>7.1%}" for share in found.by_position))
    say("  tokens a step  " + "".join(f"{tokens:>7.2f}" for tokens in found.tokens_a_step))
    say(f"Saved the head. Use it with: batchgen run --draft {draft}")


def _prepare_folder(draft: str, run: PastRun) -> Path:
    """Fails now rather than after the training."""
    if "://" in draft:
        raise UsageError(f"A head is saved to a local folder, and {draft} is a URL.")
    folder = Path(draft).expanduser()
    if folder.exists() and not (folder.is_dir() and (_holds_head(folder) or not any(folder.iterdir()))):
        raise UsageError(f"{draft} exists and is not a draft head. Choose another folder with -o.")
    run.check_target(draft)
    folder.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=folder).close()
    return folder


def _holds_head(folder: Path) -> bool:
    try:
        return json.loads((folder / "config.json").read_bytes())["speculators_model_type"] == "eagle3"
    except (OSError, ValueError, KeyError, TypeError):
        return False


@contextlib.contextmanager
def _writing(draft: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BatchgenError(f"Cannot write to {draft}: {describe(error)}") from None
