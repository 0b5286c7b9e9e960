"""From the engine's options to a hosted model. Whatever is refused is refused before the weights download."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

import torch

from batchgen.engine.model.families import Config, architecture_of
from batchgen.engine.model.files import fetch_weights, read_config
from batchgen.engine.model.fp8 import check_device
from batchgen.engine.model.hosted.build import allocate, build_skeleton
from batchgen.engine.model.hosted.config import Unsupported, check_config, choose_context, load_config
from batchgen.engine.model.hosted.halves import Halves
from batchgen.engine.model.hosted.model import Hosted
from batchgen.engine.model.hosted.probe import probe
from batchgen.engine.model.hosted.quantized import give_weights, set_aside_linears
from batchgen.engine.model.hosted.rope import fix_rope
from batchgen.engine.model.hosted.weights import stored_layouts, untie_if_stored_apart
from batchgen.engine.model.model import Model
from batchgen.engine.model.quantization import quantization_of
from batchgen.engine.model.room import check_room
from batchgen.engine.request import EngineError, EngineOptions


def load_hosted(options: EngineOptions, device: torch.device, dtype: torch.dtype, kernels: ModuleType) -> Model:
    published = read_config(options)
    if in_fp8 := bool(options.quantize or quantization_of(published)):
        check_device(device)
    with refusing(published):
        config = load_config(options, published)
        check_config(config)
        context = choose_context(config.get_text_config(), options.max_context)
        halves = Halves(build_skeleton(config, dtype))
        check_room(
            sum(weight.numel() for weight in halves.decoder.parameters()), device, dtype, in_fp8, can_split=False
        )
        linears = set_aside_linears(halves) if in_fp8 else {}
        allocate(halves.model, device)
        fix_rope(halves.decoder, context)
        heads = probe(halves, context)
    files = [] if options.random_weights else fetch_weights(options)
    untie_if_stored_apart(halves.model, files)
    model = Hosted(halves, heads, context, kernels)
    if linears:
        give_weights(linears, stored_layouts(halves.model, files), bool(options.quantize) or not files, kernels)
    if files:
        model.load(files)
    return model


@contextmanager
def refusing(published: Config) -> Iterator[None]:
    refusal = f"the architecture {architecture_of(published)} is not supported"
    try:
        yield
    except (EngineError, torch.OutOfMemoryError):
        raise
    except Unsupported as cause:
        raise EngineError(f"{refusal}: {cause}") from None
    except Exception as error:  # a family's code can fail in any way on what it was not written for
        words = " ".join(str(error).split())[:300]
        raise EngineError(f"{refusal}: its code in transformers raised {type(error).__name__}: {words}") from error
