"""Each kernel in plain torch. The shapes and contracts given here hold for the Triton versions too."""

from batchgen.engine.kernels.twins.attention import attend, attend_to_copies, merge, rope_and_store
from batchgen.engine.kernels.twins.delta import convolve, gated_norm, recur
from batchgen.engine.kernels.twins.layer import (
    add_experts,
    add_product,
    dequantize,
    gated_product,
    product,
    quantize,
    rms_norm,
)
from batchgen.engine.kernels.twins.sampling import edit_logits, look_up, sample, summarize_blocks

__all__ = [
    "add_experts",
    "add_product",
    "attend",
    "attend_to_copies",
    "convolve",
    "dequantize",
    "edit_logits",
    "gated_norm",
    "gated_product",
    "look_up",
    "merge",
    "product",
    "quantize",
    "recur",
    "rms_norm",
    "rope_and_store",
    "sample",
    "summarize_blocks",
]
