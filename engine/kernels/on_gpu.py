"""The Triton kernels under the same names as their twins."""

from batchgen.engine.kernels.attention import attend, merge
from batchgen.engine.kernels.copied import attend_to_copies
from batchgen.engine.kernels.delta import convolve, gated_norm, recur
from batchgen.engine.kernels.experts import add_experts
from batchgen.engine.kernels.gated import gated_product
from batchgen.engine.kernels.layer import rms_norm, rope_and_store
from batchgen.engine.kernels.logits import edit_logits, summarize_blocks
from batchgen.engine.kernels.products import add_product, product
from batchgen.engine.kernels.sampling import look_up, sample

__all__ = [
    "add_experts",
    "add_product",
    "attend",
    "attend_to_copies",
    "convolve",
    "edit_logits",
    "gated_norm",
    "gated_product",
    "look_up",
    "merge",
    "product",
    "recur",
    "rms_norm",
    "rope_and_store",
    "sample",
    "summarize_blocks",
]
