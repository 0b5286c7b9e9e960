"""Which quantised checkpoints can run. Imports no torch, so a job can ask before it loads anything."""

from batchgen.engine.model.families import Config, text_config
from batchgen.engine.request import FP8_BLOCK, EngineError


def check_quantization(config: Config) -> None:
    """Refuse, by name, the quantised formats that no decoder runs."""
    quantization = quantization_of(config)
    if not quantization:
        return
    name = quantization.get("quant_method", "unnamed")
    blocks = [quantization.get("weight_block_size")]
    is_fp8 = name == "fp8" and quantization.get("fmt", "e4m3") == "e4m3"
    if name == "compressed-tensors":
        groups = (quantization.get("config_groups") or {}).values()
        schemes = [group.get(side) or {} for group in groups for side in ("weights", "input_activations")]
        blocks = [scheme.get("block_structure") for scheme in schemes]
        blocks += [[1, size] for weights in schemes[::2] if (size := weights.get("group_size") or 0) > 0]
        kinds = [f"{scheme.get('type')}{scheme.get('num_bits')}" if scheme else "unquantised" for scheme in schemes]
        is_fp8 = set(kinds) == {"float8"} and not quantization.get("transform_config")
        name += f" ({kinds[0]} weights, {kinds[1]} activations)" if kinds else ""
    if not is_fp8:
        raise EngineError(f"checkpoints quantised with {name} are not supported; use the FP8 or the unquantised model")
    if odd := [block for block in blocks if block and block != [FP8_BLOCK, FP8_BLOCK]]:
        raise EngineError(f"FP8 checkpoints in blocks of {odd[0]} are not supported; use the unquantised model")


def quantization_of(config: Config) -> Config:
    return config.get("quantization_config") or text_config(config).get("quantization_config") or {}
