"""Each kernel against its torch twin: in bfloat16 on a GPU, else in float32 in Triton's interpreter."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from batchgen.engine.attention.chunks import ChunkAttention
from batchgen.engine.attention.heads import DeltaHeads, Heads
from batchgen.engine.attention.recurrence import Recurrence
from batchgen.engine.attention.tiles import gpu_tile, warp_tile
from batchgen.engine.kernels import twins
from batchgen.engine.kernels.arguments import FP8, Batch, Copies, Edits, Parts, Quantized, Routing, Update
from batchgen.engine.model import fp8
from batchgen.engine.step import MAX_DRAFTS, NOT_FINITE, OWN_PART, ROW_STATE

kernels = pytest.importorskip("batchgen.engine.kernels.on_gpu", reason="needs Triton")
GPU = torch.cuda.is_available()
DEVICE, DTYPE = ("cuda", torch.bfloat16) if GPU else ("cpu", torch.float32)
FP8_TOLERANCE = 0.05 if GPU else 0.4  # the interpreter rounds to FP8 wrongly where the exponent should rise


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def randn(*size):
    return torch.randn(size, device=DEVICE).to(DTYPE)


def ints(values):
    return torch.as_tensor(values, device=DEVICE).int()


def assert_close(actual, expected, tolerance=1.5e-2 if GPU else 1e-5):
    """Row by row, so that one wrong row cannot hide among many."""
    if isinstance(expected, Quantized):
        actual, expected, tolerance = twins.dequantize(actual), twins.dequantize(expected), FP8_TOLERANCE
    actual, expected = actual.float(), expected.float()
    worst = float(((actual - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-20)).max())
    assert worst < tolerance


def make_batch(positions, items=(), num_parts=None, num_slots=2000):
    num_parts = ints(num_parts or [0] * len(positions))
    return Batch(
        positions=ints(positions),
        slots=ints(torch.randperm(num_slots)[: len(positions)]),
        first_parts=ints(len(positions) + num_parts.cumsum(0) - num_parts),
        num_parts=num_parts,
        table=ints(torch.randperm(num_slots)),
        items=ints(items),
        num_items=ints([len(items)]),
        chunks=items,
    )


def make_parts(batch, heads):
    size = len(batch.positions) + int(batch.num_parts.sum()), heads.count, heads.dim
    values = torch.full(size, math.nan, device=DEVICE, dtype=DTYPE)
    return Parts(values, values[..., 0].float().clone())


def weight_in(kind, *size):
    if kind == "plain":
        return randn(*size) / 8
    weight = fp8.empty_fp8(size, kind == "blocks", torch.device(DEVICE))
    weight.values.copy_(randn(*size))
    weight.scales.uniform_(0.05, 0.2)
    return weight


@pytest.mark.parametrize(("width", "updated", "normed", "in_fp8"), [(576, 0, 0, 0), (4096, 1, 0, 1), (2560, 1, 1, 0)])
def test_rms_norm(width, updated, normed, in_fp8):
    x, weight = randn(7, width), randn(width)
    update, before = Update(randn(7, width), randn(width) if normed else None) if updated else None, x.clone()
    assert_close(
        kernels.rms_norm(x, weight, 1e-5, update, in_fp8), twins.rms_norm(before, weight, 1e-5, update, in_fp8)
    )
    assert_close(x, before)


@pytest.mark.parametrize(("kind", "depth"), [("rows", 320), ("blocks", 320), ("blocks", 384)])
def test_product(kind, depth):
    x, weight, bias = twins.quantize(randn(900 if GPU else 70, depth)), weight_in(kind, 144, depth), randn(144)
    assert_close(kernels.product(x, weight, bias), twins.product(x, weight, bias))


@pytest.mark.parametrize("tokens", [8, *([600, 2200, 3500] if GPU else [])])
@pytest.mark.parametrize(("kind", "gelu"), [("plain", False), ("plain", True), ("rows", False)])
def test_gated_product(tokens, kind, gelu):
    x = randn(tokens, 96)
    arguments = x if kind == "plain" else twins.quantize(x), weight_in(kind, 2 * 1032, 96), gelu
    assert_close(kernels.gated_product(*arguments), twins.gated_product(*arguments))


@pytest.mark.skipif(GPU, reason="gated_product chooses this kernel on the GPUs that it suits")
@pytest.mark.parametrize("kind", ["plain", "rows"])
def test_fused_gated_product(kind):
    from batchgen.engine.kernels.gated import fused_product

    x, weight, out = randn(2200, 96), weight_in(kind, 2 * 136, 96), randn(2200, 136)
    x = x if kind == "plain" else twins.quantize(x)
    fused_product(x, weight, out, False, programs=5)  # 36 tiles, so the last is halved
    assert_close(out, twins.gated_product(x, weight))


@pytest.mark.filterwarnings("ignore:invalid value", "ignore:All-NaN")
@pytest.mark.parametrize(
    ("tokens", "normalize", "kind"), [(3, True, "plain"), (900 if GPU else 150, False, "plain"), (9, True, "blocks")]
)
def test_add_experts(tokens, normalize, kind):
    routing = Routing(randn(5, 256) / 8, 2, normalize)
    gate_up, down = weight_in(kind, 5, 2 * 80, 256), weight_in(kind, 5, 256, 80)
    x, actual = randn(tokens, 256), randn(tokens, 256)
    expected, x[0] = actual.clone(), math.nan  # as padding may be
    kernels.add_experts(actual, x, routing, gate_up, down)
    twins.add_experts(expected, x, routing, gate_up, down)
    assert_close(actual[1:], expected[1:], *[FP8_TOLERANCE] * (kind != "plain"))


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "turned", "normed", "in_fp8"),
    [(8, 2, 128, 128, 1, 0), (9, 3, 64, 64, 0, 1), (6, 1, 80, 20, 1, 0), (2, 2, 96, 0, 0, 0)],
)
def test_rope_and_store(heads, kv_heads, dim, turned, normed, in_fp8):
    batch, rope = make_batch([0, 5, 49, 5]), randn(50, turned).float() if turned else None
    norms, own = randn(2, dim) if normed else None, heads + 2 * kv_heads
    before = randn(4, own + 3, dim), randn(2000, kv_heads, 2, dim).to(FP8 if in_fp8 else DTYPE)
    before[0][3, own - 1, 7] = math.inf if GPU or not in_fp8 else 0  # the interpreter has no NaN in FP8
    before[0][2, own - 1, 7] = 1000
    actual, expected = ([x.clone() for x in before] for _ in range(2))
    for module, (qkv, cache) in ((kernels, actual), (twins, expected)):
        module.rope_and_store(qkv[:, :own], cache, rope, norms, 1e-6, batch)
    assert_close(actual[0].clamp(max=1000), expected[0].clamp(max=1000))
    assert torch.equal(actual[1].float().isnan(), expected[1].float().isnan())
    assert_close(actual[1].float().nan_to_num(), expected[1].float().nan_to_num(), *[FP8_TOLERANCE] * in_fp8)


@pytest.mark.filterwarnings("ignore:divide by zero")
@pytest.mark.parametrize("wide", [False, True])
@pytest.mark.parametrize(
    ("heads", "in_fp8"),
    [
        (Heads(8, 2, 128, 0.1), False),
        (Heads(8, 2, 128, 0.1), True),
        (Heads(9, 3, 64, 0.1, window=200, sinks=True), False),
        (Heads(8, 2, 128, 0.1, window=200), True),
        (Heads(6, 1, 80, 0.1, cap=3), False),
        (Heads(6, 1, 80, 0.1, cap=3), True),
        (Heads(4, 2, 256, 0.06, window=30), False),
        (Heads(8, 1, 512, 0.04), False),
    ],
)
def test_attention_and_merge(heads, in_fp8, wide):
    by_one_warp = in_fp8 and heads.window
    tile = replace(warp_tile(1) if by_one_warp else gpu_tile(heads, 2, 1), programs=3)
    full = (tile.wide if wide else tile.thin) // heads.group
    # A full causal tile, a first token, and two rows under a prefix in two pieces, of which one ends before its bound.
    positions = [*range(300, 300 + full), 0, 420, 555]
    items = [
        (0, full, 0, 0, 300 + full, OWN_PART),
        (full, 1, 500, 0, 1, OWN_PART),
        (full + 1, 2, 600, 0, 256, 0),
        (full + 1, 2, 600, 256, 401, 1),
        (full + 1, 1, 600, 401, 425, OWN_PART),
        (full + 2, 1, 1200, 401, 556, OWN_PART),
    ]
    batch, cache = make_batch(positions, items, [0] * (full + 1) + [2, 2]), randn(2000, heads.kv_count, 2, heads.dim)
    cache[batch.table[600 + 421 : 1200]] = math.nan  # stale slots
    q, sinks = 2 * randn(len(positions), heads.count + 2, heads.dim), 4 + randn(heads.count) if heads.sinks else None
    actual, expected = make_parts(batch, heads), make_parts(batch, heads)
    for module, parts in ((kernels, actual), (twins, expected)):
        module.attend(q[:, : heads.count], cache.to(FP8) if in_fp8 else cache, batch, parts, heads, tile)
        module.merge(batch, parts, sinks)
    assert_close(actual.values, expected.values, *[FP8_TOLERANCE] * in_fp8)
    assert_close(actual.log_sums.clamp(min=-99), expected.log_sums.clamp(min=-99), *[FP8_TOLERANCE] * in_fp8)


@pytest.mark.parametrize("heads", [Heads(8, 2, 128, 0.1), Heads(9, 3, 64, 0.1)])
def test_attention_to_copies(heads):
    tile = replace(gpu_tile(heads, 2, 1), programs=3)
    full = tile.wide // heads.group
    # A prompt's tokens, whose copy starts at position 40, and two rows under a prefix in two pieces.
    entries = [*range(40, 190 + full), *[189 + full] * (42 - full), *range(600, 750), *[749] * 42]
    items = [(0, full, -40, 40, 190 + full, OWN_PART), (full, 2, 192, 0, 128, 0), (full, 2, 192, 128, 150, 1)]
    batch = make_batch([*range(190, 190 + full), 160, 300], num_parts=[0] * full + [2, 2])
    cache, q = randn(2000, heads.kv_count, 2, heads.dim).to(FP8), randn(full + 2, heads.count + 2, heads.dim)
    blocks = torch.full((7, heads.kv_count, 2, 64, heads.dim), math.nan, device=DEVICE).to(FP8)
    copies = Copies(ints(entries), ints(items), ints([len(entries), len(items)]), blocks)
    actual, expected = make_parts(batch, heads), make_parts(batch, heads)
    for module, parts in ((kernels, actual), (twins, expected)):
        module.attend_to_copies(q[:, : heads.count], cache, batch, parts, heads, tile, copies)
    assert torch.equal(actual.values.isnan(), expected.values.isnan())  # the two rows' own parts are not written
    assert_close(actual.values.nan_to_num(), expected.values.nan_to_num(), FP8_TOLERANCE * 1.5)
    assert_close(actual.log_sums.nan_to_num(), expected.log_sums.nan_to_num(), FP8_TOLERANCE)


@pytest.mark.skipif(not GPU, reason="needs a GPU")
def test_a_long_copy_loses_none_of_its_keys():
    heads, keys = Heads(8, 2, 128, 0.02), 1 << 16
    batch, items = make_batch([keys] * 16, num_slots=keys), [(0, 16, 0, 0, keys, OWN_PART)]
    cache, q = (randn(keys, 2, 2, 128) + 0.5).to(FP8), randn(16, 8, 128)
    copies = Copies(ints(range(keys)), ints(items), ints([keys, 1]), cache.new_empty(keys // 64, 2, 2, 64, 128))
    actual, expected = make_parts(batch, heads), make_parts(batch, heads)
    for module, parts in ((kernels, actual), (twins, expected)):
        module.attend_to_copies(q, cache, batch, parts, heads, gpu_tile(heads, 2, 1), copies)
    assert_close(actual.values, expected.values)


@pytest.mark.skipif(not GPU, reason="needs a GPU")
@pytest.mark.parametrize("heads", [Heads(8, 2, 128, 0.1), Heads(9, 3, 64, 0.1)])
def test_flashinfer_chunks(heads):
    pytest.importorskip("flashinfer")
    attention = ChunkAttention([heads], randn(1))
    attention.library.prepare(wait=True)
    chunks = [(0, 1100, 0, 0, 1100, OWN_PART), (1100, 333, 1100, 0, 833, OWN_PART)]
    batch = make_batch([*range(1100), *range(500, 833)], chunks)
    actual, expected = make_parts(batch, heads), make_parts(batch, heads)
    cache, q = randn(2000, heads.kv_count, 2, heads.dim), 2 * randn(1433, heads.count + 2, heads.dim)[:, : heads.count]
    attention(q, cache, batch, actual.values)
    twins.attend(q, cache, batch, expected, heads, None)
    assert_close(actual.values, expected.values)


@pytest.mark.parametrize("heads", [DeltaHeads(2, 4, 24, 20, 4), *[DeltaHeads(16, 32, 128, 128, 4)] * GPU])
def test_recurrence(heads):
    """Two steps: a row passes a snapshot, one starts from it, a state is copied, and tails outlast segments."""
    long = 1700 if heads.key_dim == 128 else 10
    steps = (
        [(0, long, 0, 3, 0), (long, 2, 3, 1, 1), (long + 2, 1, 3, 2, 1)],
        [(3, 1, 1, 1, 0), (0, 0, 2, 4, 0), (0, 3, 4, 2, 1)],
    )
    actual, expected = (Recurrence(heads, 1, randn(1), module) for module in (kernels, twins))
    if long > 1000:
        pytest.importorskip("fla")
        actual.library.prepare(wait=True)
        assert actual.library.kernel
    channels, convolution = sum(heads.widths), randn(heads.taps, sum(heads.widths)).T
    for recurrence in (actual, expected):
        recurrence.allocate_states(4)
    for segments, tokens in zip(steps, (long + 3, 4), strict=True):
        x, rates, read = randn(tokens, channels + 16), torch.rand(2, tokens, heads.value_count, device=DEVICE), []
        for recurrence in (actual, expected):
            recurrence.begin_step(np.array(segments, np.int32))
            read.append(recurrence(0, x[:, :channels], convolution, -rates[0] / 10, rates[1]))
        assert_close(read[0].flatten(1), read[1].flatten(1))
    gate, norm = randn(4, heads.widths[2] + 16)[:, 16:], randn(heads.value_dim).float()
    assert_close(kernels.gated_norm(read[0], gate, norm, 1e-6), twins.gated_norm(read[0], gate, norm, 1e-6))


@pytest.mark.parametrize("vocab", [100, 49152 if GPU else 9001])
def test_sample(vocab):
    filters = [(0, 1, 0), (1, 1, 0), (20, 1, 0), (700, 1, 0), (5000, 1, 0), (0, 0.5, 0), (0, 1, 0.1), (50, 0.8, 0.02)]
    settings = [(top_k, heat, top_p, min_p) for top_k, top_p, min_p in filters for heat in (0, 0.7, 3)] * (
        20 if GPU else 1
    )
    seeds = np.random.default_rng(0).integers(0, 2**32, (len(settings), 2)).tolist()
    states = np.array([(0, *seed, *rest, *[0] * 7) for seed, rest in zip(seeds, settings, strict=True)], ROW_STATE)
    logits = 2 * randn(len(states), vocab)
    logits[:, 10:20] = -math.inf
    logits[0, 3], logits[1, 99], logits[2] = math.nan, math.inf, -math.inf
    ids = ints(torch.randperm(500)[:vocab]) if vocab == 100 else None
    arguments = logits, ints(states[:, None].view(np.int32)), ints(range(len(states))), ids
    actual = kernels.sample(*arguments)
    assert actual[:3].tolist() == [NOT_FINITE] * 3
    assert actual.tolist() == twins.sample(*arguments).tolist()


@pytest.mark.parametrize("vocab", [100, 9001])
def test_edit_logits(vocab):
    penalties = [(1, 0, 0), (1.3, 0, 0), (1, 0.4, -0.2), (0.8, 0.1, 0.5)] * (200 if GPU else 2)
    draws = len(penalties)
    states = np.array([(*[0] * 7, *each, 300, 500 * (i % 3), 2, 4) for i, each in enumerate(penalties)], ROW_STATE)
    table, slot_tokens = ints(torch.randperm(2000)), ints(torch.randint(min(vocab, 300), (2000,)))
    table[:8] = ints(np.array([(5, 1.5), (99, -3), (5, -1e30), (7, -1e30)], "i4,f4").view(np.int32))
    masks = ints(torch.randint(-(2**31), 2**31, (2, -(-vocab // 32))))
    positions, mask_of = ints(torch.randint(300, 1200, (draws,))), ints(torch.arange(draws) % 3 - 1)
    edits = Edits(
        ints(states[:, None].view(np.int32)), positions, ints([8] * draws), table, slot_tokens, mask_of, masks
    )
    logits = randn(draws, vocab)
    torch.testing.assert_close(kernels.edit_logits(logits, edits), twins.edit_logits(logits, edits))


@pytest.mark.filterwarnings("ignore:divide by zero")
def test_summarize_blocks():
    logits = 4 * randn(3, 9001)
    logits[0, 256:600] = -math.inf
    torch.testing.assert_close(kernels.summarize_blocks(logits, 256), twins.summarize_blocks(logits, 256))


def test_look_up():
    table, slot_tokens = ints(torch.randperm(3000)), ints(torch.randint(4, (3000,)))
    slot_tokens[table[1520]] = 9  # seen nowhere before
    slot_tokens[table[1600:1640]] = 2  # a guess that runs past the end
    arguments = ints([1, 0, 2, 3, 4]), ints([0, 0, 1500, 1600, 1700]), ints([1400, 0, 20, 39, 1]), table, slot_tokens
    actual, expected = ints(torch.zeros(2, 5, MAX_DRAFTS + 1))
    assert kernels.look_up(*arguments, actual).tolist() == twins.look_up(*arguments, expected).tolist()
    assert actual.tolist() == expected.tolist()


def test_lookup_continues_the_longest_match():
    text = ints([0, 1, 2, 3, 4, 5, 9, 3, 8, 8, 2, 3])
    guesses = ints(torch.zeros(2, 4))
    assert twins.look_up(ints([1]), ints([0]), ints([11]), ints(range(12)), text, guesses).tolist() == [2]
    assert guesses[1].tolist() == [4, 5, 9, 3]
