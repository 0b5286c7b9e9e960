"""Long prefill chunks through FlashInfer, which compiles in the background while Triton does the work."""

import logging
import sys
import threading
from collections.abc import Callable

import torch
from torch import Tensor

from batchgen.engine.kernels.arguments import Batch
from batchgen.engine.model.shape import Shape
from batchgen.engine.step import Ints

# Importing FlashInfer stalls the steps for about a second. It begins once the tokens that lay this far from their
# prompt's end, times the numbers in one token's queries, show that the job will win that back.
LONG_PROMPT, WORTH_IMPORTING = 8192, 2.5e9
MIN_CHUNK = 3500 * 3500  # tokens times positions; below this, copying the keys costs what the kernel gains


class ChunkAttention:
    def __init__(self, shape: Shape, device: torch.device, dtype: torch.dtype) -> None:
        self._prefill: Callable[..., Tensor] | None = None
        # A daemon, so that a job which ends first does not wait for the compiler.
        self._loader = threading.Thread(target=self._load, args=(shape, device, dtype), daemon=True)
        self._untried = device.type == "cuda" and dtype.itemsize == 2 and shape.head_dim in (64, 128, 256)
        self._long_tokens_left = WORTH_IMPORTING / (shape.layers * shape.heads * shape.head_dim)

    @property
    def min_chunk(self) -> int | None:
        return MIN_CHUNK if self._prefill else None

    def notice(self, offsets: Ints) -> None:
        """offsets: of a step's tokens, from the last of their prompt."""
        if self._untried:
            self._long_tokens_left -= int((offsets < -LONG_PROMPT).sum())
            if self._long_tokens_left < 0:
                self.prepare()

    def prepare(self, wait: bool = False) -> None:
        if self._untried:
            self._untried = False
            self._loader.start()
        if wait and self._loader.is_alive():
            self._loader.join()

    def __call__(self, q: Tensor, cache: Tensor, batch: Batch, chunks: list[list[int]]) -> None:
        assert self._prefill
        for first, count, table, start, end, _ in chunks:
            # Copying the keys out costs little beside the products, and FlashInfer is fastest on contiguous ones.
            k, v = cache.index_select(0, batch.table[table + start : table + end]).unbind(2)
            batch.parts[first : first + count] = self._prefill(q[first : first + count], k, v, causal=True)

    def _load(self, shape: Shape, device: torch.device, dtype: torch.dtype) -> None:
        # The import holds the interpreter lock for seconds, and each step needs that lock back hundreds of times.
        interval = sys.getswitchinterval()
        sys.setswitchinterval(2e-5)
        try:
            from flashinfer import single_prefill_with_kv_cache

            with torch.cuda.device(device):
                x = torch.zeros(128, 1, shape.head_dim, device=device, dtype=dtype)
                single_prefill_with_kv_cache(x, x, x, causal=True)
        except Exception as error:  # not installed, no nvcc, a failed compile: whichever it is, Triton goes on
            logging.getLogger(__name__).info("Long prompts run on Triton, since FlashInfer did not load: %s", error)
        else:
            self._prefill = single_prefill_with_kv_cache
        finally:
            sys.setswitchinterval(interval)
