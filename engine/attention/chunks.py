"""Long prefill chunks through FlashInfer, which compiles in the background while Triton does the work."""

import logging
import threading
from collections.abc import Callable

import torch
from torch import Tensor

from batchgen.engine.kernels.arguments import Batch
from batchgen.engine.model.shape import Shape

MIN_CHUNK = 1024  # tokens; below this, leaving the CUDA graph costs more than the kernel gains


class ChunkAttention:
    def __init__(self, shape: Shape, device: torch.device, dtype: torch.dtype) -> None:
        self._prefill: Callable[..., Tensor] | None = None
        # A daemon, so that a job which ends first does not wait for the compiler.
        self.loader = threading.Thread(target=self._load, args=(shape, device, dtype), daemon=True)
        self._untried = device.type == "cuda" and dtype.itemsize == 2 and shape.head_dim in (64, 128, 256)

    @property
    def min_chunk(self) -> int | None:
        return MIN_CHUNK if self._prefill else None

    def prepare(self) -> None:
        """Begin to load FlashInfer. Its import takes seconds, so only a job with long prompts asks for it."""
        if self._untried:
            self._untried = False
            self.loader.start()

    def __call__(self, q: Tensor, cache: Tensor, batch: Batch, chunks: list[list[int]]) -> None:
        assert self._prefill
        for first, count, table, start, end, _ in chunks:
            # Copying the keys out costs little beside the products, and FlashInfer is fastest on contiguous ones.
            k, v = cache.index_select(0, batch.table[table + start : table + end]).unbind(2)
            batch.parts[first : first + count] = self._prefill(q[first : first + count], k, v, causal=True)

    def _load(self, shape: Shape, device: torch.device, dtype: torch.dtype) -> None:
        try:
            from flashinfer import single_prefill_with_kv_cache

            with torch.cuda.device(device):
                x = torch.zeros(128, 1, shape.head_dim, device=device, dtype=dtype)
                single_prefill_with_kv_cache(x, x, x, causal=True)
        except Exception as error:  # not installed, no nvcc, a failed compile: whichever it is, Triton goes on
            logging.getLogger(__name__).info("Long prompts run on Triton, since FlashInfer did not load: %s", error)
        else:
            self._prefill = single_prefill_with_kv_cache
