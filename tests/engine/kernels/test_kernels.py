"""Each kernel against its torch twin: in bfloat16 on a GPU, else in float32 in Triton's interpreter."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from batchgen.engine.attention.chunks import ChunkAttention
from batchgen.engine.attention.tiles import gpu_tile
from batchgen.engine.kernels import twins
from batchgen.engine.kernels.arguments import Batch, Edits, Routing
from batchgen.engine.model.shape import Shape
from batchgen.engine.step import MAX_DRAFTS, NOT_FINITE, OWN_PART, ROW_STATE

kernels = pytest.importorskip("batchgen.engine.kernels.on_gpu", reason="needs Triton")
GPU = torch.cuda.is_available()
DEVICE, DTYPE = ("cuda", torch.bfloat16) if GPU else ("cpu", torch.float32)
HEADS = [(8, 2, 128), (9, 3, 64), (6, 1, 80)]  # query heads, KV heads, width


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def randn(*size):
    return torch.randn(size, device=DEVICE).to(DTYPE)


def ints(values):
    return torch.as_tensor(values, device=DEVICE).int()


def assert_close(actual, expected):
    """Row by row, so that one wrong row cannot hide among many."""
    error = (actual.float() - expected.float()).norm(dim=-1) / expected.float().norm(dim=-1)
    assert error.max() < (1.5e-2 if GPU else 1e-5)


def make_batch(positions, heads, dim, items=(), num_parts=None, num_slots=2000):
    num_parts = ints(num_parts or [0] * len(positions))
    parts = torch.full((len(positions) + int(num_parts.sum()), heads, dim), math.nan, device=DEVICE, dtype=DTYPE)
    return Batch(
        positions=ints(positions),
        slots=ints(torch.randperm(num_slots)[: len(positions)]),
        first_parts=ints(len(positions) + num_parts.cumsum(0) - num_parts),
        num_parts=num_parts,
        table=ints(torch.randperm(num_slots)),
        items=ints(items),
        num_items=ints([len(items)]),
        parts=parts,
        log_sums=parts[..., 0].float().clone(),
    )


def copy_of(batch):
    return replace(batch, parts=batch.parts.clone(), log_sums=batch.log_sums.clone())


@pytest.mark.parametrize("width", [576, 4096])
def test_rms_norm(width):
    x, weight = randn(7, width), randn(width)
    assert_close(kernels.rms_norm(x, weight, 1e-5), twins.rms_norm(x, weight, 1e-5))


@pytest.mark.parametrize("tokens", [8, *([600, 2200, 3500] if GPU else [])])
def test_gated_product(tokens):
    x, weight = randn(tokens, 96), randn(2 * 1032, 96) / 8
    assert_close(kernels.gated_product(x, weight), twins.gated_product(x, weight))


@pytest.mark.skipif(GPU, reason="gated_product chooses this kernel on the GPUs that it suits")
def test_fused_gated_product():
    from batchgen.engine.kernels.gated import fused_product

    x, weight, out = randn(2200, 96), randn(2 * 136, 96) / 8, randn(2200, 136)
    fused_product(x, weight, out, programs=5)  # 36 tiles, so the last is halved
    assert_close(out, twins.gated_product(x, weight))


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize(("tokens", "normalize"), [(3, True), (900 if GPU else 150, False)])
def test_add_experts(tokens, normalize):
    routing, gate_up, down = Routing(randn(5, 128) / 8, 2, normalize), randn(5, 2 * 72, 128) / 8, randn(5, 128, 72) / 4
    x, actual = randn(tokens, 128), randn(tokens, 128)
    expected, x[0] = actual.clone(), math.nan  # as padding may be
    kernels.add_experts(actual, x, routing, gate_up, down)
    twins.add_experts(expected, x, routing, gate_up, down)
    assert_close(actual[1:], expected[1:])


@pytest.mark.parametrize(("heads", "kv_heads", "dim"), HEADS)
def test_rope_and_store(heads, kv_heads, dim):
    batch, rope = make_batch([0, 5, 49, 5], heads, dim), randn(50, dim).float()
    norms = None if dim == 64 else randn(2, dim)
    before = randn(4, heads + 2 * kv_heads, dim), randn(2000, kv_heads, 2, dim)
    before[0][3, -1, 7] = math.inf
    actual, expected = ([x.clone() for x in before] for _ in range(2))
    kernels.rope_and_store(*actual, rope, norms, 1e-6, batch)
    twins.rope_and_store(*expected, rope, norms, 1e-6, batch)
    assert_close(actual[0][:, :heads], expected[0][:, :heads])
    assert torch.equal(actual[1].isnan(), expected[1].isnan())
    assert_close(actual[1].nan_to_num(), expected[1].nan_to_num())


@pytest.mark.parametrize("queries", [16, 64])
@pytest.mark.parametrize(("heads", "kv_heads", "dim"), HEADS)
def test_attention_and_merge(heads, kv_heads, dim, queries):
    full = queries // (heads // kv_heads)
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
    actual = make_batch(positions, heads, dim, items, [0] * (full + 1) + [2, 2])
    expected, cache = copy_of(actual), randn(2000, kv_heads, 2, dim)
    cache[actual.table[600 + 421 : 1200]] = math.nan  # stale slots
    q = 2 * randn(len(positions), heads + 2, dim)
    for module, batch in ((kernels, actual), (twins, expected)):
        module.attend(
            q[:, :heads], cache, batch, replace(gpu_tile(heads // kv_heads, dim, torch.bfloat16, 1), programs=3)
        )
        module.merge(batch)
    assert_close(actual.parts, expected.parts)
    assert_close(actual.log_sums, expected.log_sums)


@pytest.mark.skipif(not GPU, reason="needs a GPU")
@pytest.mark.parametrize(("heads", "kv_heads", "dim"), HEADS[:2])
def test_flashinfer_chunks(heads, kv_heads, dim):
    pytest.importorskip("flashinfer")
    attention = ChunkAttention(Shape(1, 1, 1, heads, kv_heads, dim, 1, 0, *[False] * 4), torch.device("cuda", 0), DTYPE)
    attention.prepare(wait=True)
    chunks = [(0, 1100, 0, 0, 1100, OWN_PART), (1100, 333, 1100, 0, 833, OWN_PART)]
    actual = make_batch([*range(1100), *range(500, 833)], heads, dim, chunks)
    expected, cache, q = copy_of(actual), randn(2000, kv_heads, 2, dim), 2 * randn(1433, heads + 2, dim)
    attention(q[:, :heads], cache, actual, chunks)
    twins.attend(q[:, :heads], cache, expected, None)
    assert_close(actual.parts, expected.parts)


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
