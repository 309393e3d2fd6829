import pytest
import torch

import kvq_plugin as kvq
from kvq_plugin.bench.shape import random_shaping
from kvq_plugin.shaping.op import write_shaped_kv
from kvq_plugin.shaping.tables import ShapingTables
from support import kvq4
from support.tensors import assert_same_bytes, memory_of, paged

HEADS, PAGE = 2, 16
SCALES = (torch.tensor([0.125, 0.25]), torch.tensor([0.03]))


class Written:
    """Everything is on the CPU afterwards."""

    def __init__(self, device, shaping, rows, slots=None, layout="vllm", **options):
        tokens, _, size = rows[1].shape
        slots = torch.arange(tokens) if slots is None else slots
        *caches, steps = kvq4.empty_cache(tokens // PAGE + 1, PAGE, HEADS, size, layout, device)
        rows, stats = [x.to(device) for x in rows], kvq.WriteStats(HEADS, device)
        unrounded = torch.empty_like(rows[1])
        arguments = {"query_dtype": rows[0].dtype, "round_query": False} | options
        cache = paged(caches, [x.to(device) for x in SCALES], arguments.pop("steps", steps))
        self.query = write_shaped_kv(
            *rows, cache, slots.to(device),
            ShapingTables.of(shaping, device), stats=stats, key_copy=unrounded, **arguments,
        ).cpu()  # fmt: skip
        self.caches, self.steps = [one.cpu() for one in caches], steps.cpu()
        self.memory, self.counts = memory_of(caches[0]).cpu(), stats.read()
        self.unrounded_key = unrounded.cpu()
        self.key, self.value = kvq4.read(self.caches, self.steps, slots.clamp(0, tokens), SCALES)


def random_rows(tokens, size, dtype=torch.bfloat16):
    return torch.randn(tokens, 4 * HEADS, size).to(dtype).split([2 * HEADS, HEADS, HEADS], dim=1)


def distance(found, exact):
    return float((found - exact).norm() / exact.norm())


@pytest.mark.sanitizer
@pytest.mark.parametrize("layout", kvq4.LAYOUTS)
@pytest.mark.parametrize("size", [64, 72, 96, 128, 256])
def test_the_cache_holds_shaped_keys_and_the_values(device, size, layout):
    rows = random_rows(40, size)
    written = Written(device, random_shaping(HEADS, size), rows, torch.randperm(40), layout)
    assert 0.08 < distance(written.value, rows[2]) < 0.115
    assert 0.08 < distance(written.key, written.unrounded_key) < 0.2
    assert (written.counts.tokens, written.counts.key.clipped) == (40, [0, 0])


@pytest.mark.gpu
@pytest.mark.sanitizer
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("tokens", [37, 9000])  # They take different kernels.
@pytest.mark.parametrize("size", [64, 80, 128, 200, 256])
def test_the_kernel_equals_its_reference_but_for_the_order_of_ks_sums(size, tokens, dtype):
    shaping, rows = random_shaping(HEADS, size), random_rows(tokens, size, dtype)
    slots = torch.randperm(tokens)
    expected, found = (Written(device, shaping, rows, slots) for device in ("cpu", "cuda"))
    assert_same_bytes(found.caches[1], expected.caches[1])
    assert_same_bytes(found.steps[..., 1], expected.steps[..., 1])
    torch.testing.assert_close(found.steps, expected.steps, rtol=2e-3, atol=0, equal_nan=True)
    assert (found.key == expected.key).all(-1).double().mean() > 0.9
    assert distance(found.query.float(), expected.query.float()) < 1e-3
    assert found.counts.value == expected.counts.value


@pytest.mark.parametrize("tokens", [20, 9000])
def test_zeros_nan_and_infinities_are_defined_and_counted_and_spoil_no_other_vector(device, tokens):
    shaping, (query, key, value) = random_shaping(HEADS, 64), random_rows(tokens, 64)
    shaping.offset[0] = key[1, 0].float()  # so that this key is all zeros once it is shaped
    clean = Written(device, shaping, (query, key, value))
    value[1, 0] = 0
    key[2, 0, 5] = value[2, 0, 5] = torch.nan
    key[3, 1, 9] = value[3, 1, 9] = torch.inf
    found = Written(device, shaping, (query, key, value))
    for rows, before in ((found.key, clean.key), (found.value, clean.value)):
        assert not rows[1, 0].any()
        assert rows[2, 0].isnan().all()
        assert rows[3, 1].isfinite().all()
        assert torch.equal(rows[4:], before[4:])
    assert float(found.value[3, 1, 9]) == pytest.approx(448 * 0.03, rel=0.1)
    counts = found.counts
    assert (counts.key.non_finite[0], counts.value.non_finite) == (64, [1, 1])
    assert counts.key.clipped[0] == 0 < counts.key.clipped[1]


@pytest.mark.sanitizer
def test_padding_and_wild_slots_are_not_written(device):
    is_gpu = device == "cuda"  # The CPU raises on a wild slot.
    slots, rows = torch.tensor([-1, 0, 10**6 * is_gpu, -1]), random_rows(4, 64)
    written = Written(device, random_shaping(HEADS, 64), rows, slots, skip_slot=0)
    assert (written.memory == 0xFF).all()
    assert (written.counts.tokens, written.counts.out_of_range) == (0, is_gpu)


@pytest.mark.parametrize(
    ("size", "dtype", "options", "cause"),
    [
        (32, torch.bfloat16, {}, "a multiple of 8, from 64 to 256, not 32"),
        (64, torch.float32, {}, "kvq4 takes 16-bit Q, K and V"),
        (64, torch.bfloat16, {"round_query": True}, "does not round Q"),
        (64, torch.bfloat16, {"steps": torch.ones(1, PAGE, HEADS, 2)}, "steps must be float16"),
        (64, torch.bfloat16, {"steps": torch.ones(2, 2).half()}, "a pair for each slot and head"),
    ],
)
def test_a_bad_argument_is_named(device, size, dtype, options, cause):
    if "steps" in options:
        options = {"steps": options["steps"].to(device)}
    with pytest.raises(ValueError, match=cause):
        Written(device, random_shaping(HEADS, size), random_rows(4, size, dtype), **options)
