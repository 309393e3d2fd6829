"""Every op's rounding, against ml_dtypes."""

import numpy as np
import pytest
import torch

import kvq_plugin as kvq
from kvq_plugin.formats.fp8 import FORMATS
from support.tensors import (
    E4M3,
    FLOATS,
    FNUZ,
    ORACLE_TYPES,
    assert_same_bytes,
    every_value,
    many_scales,
    oracle_codes,
)


@pytest.fixture(params=list(FORMATS), ids=str)
def fp8(request, device):
    if request.param == FNUZ and device == "cuda":
        pytest.skip("only the references serve E4M3FNUZ")
    return request.param


def write_by_head(rows, scales, fp8, device):
    """Codes of [heads, head_size] rows, with one scale a head, from both K's and V's path."""
    rows, scales = rows[None].to(device), scales.to(device)
    key_cache, value_cache = (torch.empty(rows.shape, dtype=fp8, device=device) for _ in "kv")
    slots = torch.zeros(1, dtype=torch.int64, device=device)
    kvq.write_kv(rows, rows, key_cache, value_cache, slots, scales, scales)
    assert_same_bytes(key_cache, value_cache)
    return key_cache[0]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_quantize_rounds_every_value_at_many_scales(dtype, fp8, device):
    x = every_value(dtype)
    for scale in many_scales().split(1):
        q, _ = kvq.quantize(x.to(device), scale.to(device), fp8_dtype=fp8)
        assert_same_bytes(q, oracle_codes(x, scale, fp8))


@pytest.mark.parametrize("head_size", [128, 2], ids=["vector", "scalar"])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_write_rounds_every_value_at_many_scales(dtype, head_size, fp8, device):
    x, scales = every_value(dtype).view(-1, head_size), many_scales()
    if device == "cpu":
        scales = scales[::8]
    rows, scales = x.repeat(len(scales), 1), scales.repeat_interleave(len(x))
    codes = write_by_head(rows, scales, fp8, device)
    assert_same_bytes(codes, oracle_codes(rows, scales[:, None], fp8))


def test_scales_that_put_a_value_next_to_a_tie(fp8, device):
    """For every fp16 mantissa and every FP8 tie, the scales at which the code changes."""
    codes = torch.arange(127, dtype=torch.uint8).view(fp8).float()
    ties = ((codes[1:] + codes[:-1]) / 2)[:24]  # the subnormal range and two binades
    values = 1 + torch.arange(1024) / 1024
    nearest = (values[:, None] / ties).view(torch.int32)
    scales = (nearest[..., None] + torch.arange(-3, 4).int()).view(torch.float32)
    rows = values[:, None].expand(-1, scales[0].numel()).reshape(-1, 1).half().repeat(1, 8)
    scales = scales.flatten()
    codes = write_by_head(rows, scales, fp8, device)
    assert_same_bytes(codes, oracle_codes(rows, scales[:, None], fp8))


def test_the_split_reciprocal_is_precise_enough_for_16_bit_inputs():
    """The margin that csrc/formats/fp8.cuh relies on, over all mantissas.

    A quotient's FP8 code can change only where its fp32 rounding moves on to or off a tie, which
    has at most five bits. No quotient may lie within the division's error of such an edge.
    """
    values = 1 + np.arange(1024)[:, None, None] / 1024
    ties = (np.arange(16, 32) / 16).astype(np.float32)
    neighbours = np.stack([np.nextafter(ties, np.float32(bound)) for bound in (0, 4)])
    edges = ((ties.astype(np.float64) + neighbours) / 2).reshape(1, -1, 1)
    nearest = (values / edges).astype(np.float32).view(np.int32)
    scale_bits = nearest + np.arange(-1, 2, dtype=np.int32)
    distance = np.abs(values / scale_bits.view(np.float32) / edges - 1)

    all_ones = scale_bits & 0x7FFFFF == 0x7FFFFF
    assert distance[~all_ones].min() > 2.0**-36
    assert distance[all_ones].min() < 2.0**-42


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_dequantize_multiplies_every_code_in_fp32(dtype, fp8, device):
    codes = torch.arange(256, dtype=torch.uint8)
    for scale in many_scales().split(1):
        with np.errstate(all="ignore"):
            product = codes.numpy().view(ORACLE_TYPES[fp8]).astype(np.float32) * scale.numpy()
        x = kvq.dequantize(codes.view(fp8).to(device), scale.to(device), dtype)
        expected = torch.from_numpy(product).to(dtype)
        torch.testing.assert_close(x.cpu(), expected, rtol=0, atol=0, equal_nan=True)
        assert_same_bytes(x, kvq.dequantize(codes.view(fp8), scale, dtype))


def test_overflow_saturates_and_nan_stays(device):
    x = torch.tensor([1000, -1000, float("inf"), -float("inf"), float("nan"), -0.0], device=device)
    for dtype in FLOATS:
        q, _ = kvq.quantize(x.to(dtype), torch.ones(1, device=device))
        assert q.view(torch.uint8).tolist() == [0x7E, 0xFE, 0x7E, 0xFE, 0x7F, 0x80]


def test_fnuz_stores_the_same_codes_under_a_scale_that_the_caller_doubled_once():
    x, scale = torch.randn(1000).abs() + 0.1, torch.tensor([0.02])
    fn, _ = kvq.quantize(x, scale, fp8_dtype=E4M3)
    fnuz, _ = kvq.quantize(x, scale * 2, fp8_dtype=FNUZ)
    assert_same_bytes(fnuz, fn)
    assert torch.equal(kvq.dequantize(fnuz, scale * 2, x.dtype), kvq.dequantize(fn, scale, x.dtype))
