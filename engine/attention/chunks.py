"""Long prefill chunks through FlashInfer."""

from collections.abc import Sequence

from torch import Tensor

from batchgen.engine.attention.background import BackgroundKernel, Kernel
from batchgen.engine.attention.heads import Heads, are_plain
from batchgen.engine.kernels.arguments import Batch
from batchgen.engine.step import Ints

# Importing FlashInfer stalls the steps for about a second. It begins once the tokens that lay this far from their
# prompt's end, times the numbers in one token's queries, show that the job will win that back.
LONG_PROMPT, WORTH_IMPORTING = 8192, 2.5e9
MIN_CHUNK = 3500 * 3500  # tokens times positions; below this, copying the keys costs what the kernel gains


class ChunkAttention:
    def __init__(self, layers: Sequence[Heads], like: Tensor) -> None:
        self._heads, self._like = layers[0], like
        heads = self._heads
        worth = WORTH_IMPORTING / (len(layers) * heads.count * heads.dim)
        # Each feature would be one more kernel to compile.
        usable = are_plain(layers) and like.itemsize == 2 and heads.dim in (64, 128, 256)
        self.library = BackgroundKernel(self._load, like.device, worth, usable)

    @property
    def min_chunk(self) -> int | None:
        return MIN_CHUNK if self.library.kernel else None

    def notice(self, offsets: Ints) -> None:
        """offsets: of a step's tokens, from the last of their prompt."""
        self.library.notice(int((offsets < -LONG_PROMPT).sum()))

    def __call__(self, q: Tensor, cache: Tensor, batch: Batch, out: Tensor) -> None:
        prefill = self.library.kernel
        assert prefill
        for first, count, table, start, end, _ in batch.chunks:
            # Copying the keys out costs little beside the products, and FlashInfer is fastest on contiguous ones.
            k, v = cache.index_select(0, batch.table[table + start : table + end]).to(q.dtype).unbind(2)
            out[first : first + count] = prefill(
                q[first : first + count], k, v, causal=True, sm_scale=self._heads.scale
            )

    def _load(self) -> Kernel:
        from flashinfer import single_prefill_with_kv_cache

        x = self._like.new_zeros(128, 1, self._heads.dim)
        single_prefill_with_kv_cache(x, x, x, causal=True)
        return single_prefill_with_kv_cache  # type: ignore[no-any-return]
