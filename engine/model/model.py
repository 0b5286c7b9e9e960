"""What the runner needs of a model. The fused decoder is one, and so is transformers' own code with our attention."""

from pathlib import Path
from types import ModuleType
from typing import Protocol

from torch import Tensor

from batchgen.engine.attention.attention import Attention
from batchgen.engine.attention.heads import Heads
from batchgen.engine.attention.recurrence import Recurrence
from batchgen.engine.kernels.arguments import Batch
from batchgen.engine.model.group import Group


class Model(Protocol):
    kernels: ModuleType
    group: Group
    heads: tuple[Heads, ...]  # of each attention layer, as this rank holds it
    recurrence: Recurrence | None  # of the layers that keep a state instead
    hidden: int
    vocab: int
    max_context: int
    embedding: Tensor  # [vocabulary, hidden]; its device and its precision are the model's
    output: Tensor  # [vocabulary, hidden], which a draft head may share
    has_output_head: bool  # without one it can only embed

    def forward(
        self, ids: Tensor, stream: Tensor, batch: Batch, attention: Attention, taps: tuple[int, ...]
    ) -> list[Tensor]:
        """Leave in `stream`, [tokens, hidden], what `finish` needs. Returns the input of each of the layers `taps`."""

    def finish(self, stream: Tensor, attended: Tensor) -> Tensor:
        """The final states, [draws, hidden], from some tokens' stream and their last attention's result."""

    def logits(self, states: Tensor) -> Tensor: ...

    def load(self, files: list[Path]) -> None:
        """Replace the weights in place. Those that do not fit raise EngineError and change nothing."""
