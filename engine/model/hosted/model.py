"""transformers' model as the runner sees it."""

from pathlib import Path
from types import ModuleType

from torch import Tensor

from batchgen.engine.attention.attention import Attention
from batchgen.engine.attention.heads import Heads
from batchgen.engine.attention.recurrence import Recurrence
from batchgen.engine.kernels.arguments import Batch
from batchgen.engine.model.group import ALONE
from batchgen.engine.model.hosted.halves import Halves, decoder_layers, tapping
from batchgen.engine.model.hosted.plug import StepAttention
from batchgen.engine.model.hosted.weights import load_weights


class Hosted:
    def __init__(self, halves: Halves, heads: tuple[Heads, ...], max_context: int, kernels: ModuleType) -> None:
        self._halves, self._layers = halves, decoder_layers(halves.decoder)
        self.heads, self.max_context, self.kernels, self.group = heads, max_context, kernels, ALONE
        self.embedding: Tensor = halves.model.get_input_embeddings().weight
        self.output: Tensor = halves.model.get_output_embeddings().weight
        self.hidden, self.vocab = self.output.shape[1], len(self.output)
        self.has_output_head = True
        self.recurrence: Recurrence | None = None

    def forward(
        self, ids: Tensor, stream: Tensor, batch: Batch, attention: Attention, taps: tuple[int, ...]
    ) -> list[Tensor]:
        attend = StepAttention(self.heads, attention, batch, self.kernels)
        with tapping([self._layers[tap] for tap in taps]) as tapped:
            stream.copy_(self._halves.states(ids, batch.positions, attend))
        return [tapped[self._layers[tap]][0].to(stream.dtype) for tap in taps]

    def finish(self, stream: Tensor, attended: Tensor) -> Tensor:
        return stream

    def logits(self, states: Tensor) -> Tensor:
        return self._halves.logits(states)

    def load(self, files: list[Path]) -> None:
        self.has_output_head = load_weights(self._halves.model, files)
