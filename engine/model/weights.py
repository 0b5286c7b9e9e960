"""The fused decoder's tensors, and filling them from a checkpoint."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from batchgen.engine.kernels.arguments import Matrix, Quantized
from batchgen.engine.model import fp8
from batchgen.engine.model.checkpoint import EMBEDDING, HEAD
from batchgen.engine.model.group import ALONE, Group
from batchgen.engine.model.layer import empty_layer, layer_tensors
from batchgen.engine.model.shape import Shape
from batchgen.engine.request import FP8_BLOCK, EngineError

READERS = 8  # one thread waits on each page of a mapped file in turn


class Weights:
    def __init__(
        self,
        shape: Shape,
        like: Tensor,
        group: Group = ALONE,
        quantize: bool = False,
        checkpoint: Mapping[str, Matrix] | None = None,
    ) -> None:
        """Holds the group's rank's slice. A layer's matrix is FP8 with `quantize`, or if it is in the checkpoint."""

        def matrix(layer: int, name: str, size: tuple[int, ...]) -> Matrix:
            stored = (checkpoint or {}).get(f"layers.{layer}.{name}.weight")
            if not isinstance(stored, Quantized):
                return fp8.empty_fp8(size, False, like.device) if quantize else like.new_empty(size)
            if stored.in_blocks and group.size > 1 and size[-1] % FP8_BLOCK and size[-1] < stored.shape[-1]:
                raise EngineError(f"--tensor-parallel {group.size} would cut through the FP8 blocks of {name}")
            return fp8.empty_fp8(size, stored.in_blocks, like.device)

        if checkpoint and checkpoint.get(HEAD) is not checkpoint.get(EMBEDDING):
            shape = replace(shape, tied=False)
        self._whole, self._group, self._quantize, self.shape = shape, group, quantize, shape.split(group.size)
        vocab = shape.vocab if shape.vocab % group.size else shape.vocab // group.size
        self.embedding = like.new_empty(vocab, shape.hidden)
        self.layers = [
            empty_layer(self.shape, kind, shape.hidden, like, partial(matrix, index))
            for index, kind in enumerate(shape.layer_types)
        ]
        self.norm = self.layers[0].mlp_norm.new_empty(shape.hidden)  # empty_like would import sympy on the meta device
        self.head = self.embedding if shape.tied else like.new_empty(vocab, shape.hidden)
        self.has_head = True

    def count_most(self) -> int:
        """The weights of the large matrices."""
        matrices = [x for layer in self.layers for x in (layer.qkv, layer.out, layer.gate_up, layer.down)]
        return sum(x.shape.numel() for x in (*matrices, *{self.embedding, self.head}))

    def randomize(self) -> None:
        generator = torch.Generator(self.norm.device).manual_seed(0)
        for name, target in self._targets().items():
            values = target if isinstance(target, Tensor) else self.embedding.new_empty(target.shape)
            values.fill_(1) if name.endswith("norm.weight") else values.normal_(0, 0.02, generator=generator)
            fp8.copy(target, values)

    def load(self, checkpoint: Mapping[str, Matrix], only_embeds: bool = False) -> None:
        """Checks every name and shape before it changes anything. The model is never held twice."""
        targets, whole = self._targets(), Weights(self._whole, self.embedding.to("meta"))._targets()
        for name, source in checkpoint.items():
            if name in targets:
                self._check(name, source, targets[name], whole[name])
            elif name != HEAD:
                raise EngineError(f"the checkpoint holds the tensor {name}, which its config.json has no use for")
            elif source is not checkpoint.get(EMBEDDING):
                raise EngineError(f"the tensor {HEAD} differs from the embedding, to which the loaded model ties it")
        missing = targets.keys() - checkpoint.keys()
        if missing - ({HEAD} if only_embeds else set()):
            raise EngineError(f"the model's safetensors files lack {len(missing)} tensors, such as {min(missing)}")
        self.has_head = not missing

        def copy(name: str) -> None:
            target = targets[name]
            source, own = checkpoint[name], tuple(map(self._slice, target.shape, whole[name].shape))
            fp8.copy(target, source[own] if isinstance(source, Tensor) else fp8.cut(source, *own))
            if self.shape.centered_norms and name.endswith("norm.weight") and ".linear_attn." not in name:
                assert isinstance(target, Tensor)
                target.add_(1)

        self._wait()  # the threads have streams of their own
        with ThreadPoolExecutor(READERS) as readers:
            list(readers.map(copy, [name for name in checkpoint if name in targets]))
        self._wait()

    def _check(self, name: str, source: Matrix, target: Matrix, whole: Matrix) -> None:
        if source.shape != whole.shape:
            raise EngineError(f"the tensor {name} is {list(source.shape)}, but config.json implies {list(whole.shape)}")
        if isinstance(target, Tensor):
            return
        if isinstance(source, Tensor):
            fits = self._quantize
        else:
            fits = target.in_blocks == (source.in_blocks and target.shape[1] > FP8_BLOCK)
        if not fits:
            raise EngineError(f"the tensor {name} is not quantised as the matrix that it belongs to is")

    def _wait(self) -> None:
        if self.norm.is_cuda:
            torch.cuda.synchronize(self.norm.device)

    def _slice(self, own: int, whole: int) -> slice:
        """This rank's part of one dimension."""
        start = self._group.rank * (whole // own) // self._group.size * own
        return slice(start, start + own)

    def _targets(self) -> dict[str, Matrix]:
        named: dict[str, Matrix] = {EMBEDDING: self.embedding, "norm.weight": self.norm}
        if not self.shape.tied:
            named[HEAD] = self.head
        for index, layer in enumerate(self.layers):
            named |= {f"layers.{index}.{name}": tensor for name, tensor in layer_tensors(self.shape, layer).items()}
        return named
