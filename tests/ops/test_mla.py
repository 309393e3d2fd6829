import importlib
from importlib.util import find_spec

import pytest
import torch

import kvq_plugin as kvq
from support.tensors import (
    E4M3,
    E5M2,
    assert_same_bytes,
    clone_to,
    every_value,
    guarded,
    memory_of,
    oracle_codes,
    spiky,
)


@pytest.mark.sanitizer
@pytest.mark.parametrize("slot_dims", [(12,), (3, 4)])
@pytest.mark.parametrize("widths", [(512, 64), (10, 3)])
def test_rows_hold_the_latent_and_then_the_rotary_part(device, widths, slot_dims):
    rows, scale = spiky((3, sum(widths)), torch.bfloat16), torch.tensor([0.07])
    expected = guarded((*slot_dims, sum(widths)), torch.uint8)
    cache, stats = clone_to(expected, device), kvq.WriteStats(1, device)
    slots = torch.tensor([9, -1, 2], device=device)
    kvq.write_mla(
        *rows.to(device).split(widths, dim=1), cache, slots, scale.to(device), stats=stats
    )
    expected.view(12, -1)[[9, 2]] = oracle_codes(rows[[0, 2]], scale, E4M3)
    assert torch.equal(memory_of(cache).cpu(), memory_of(expected))
    assert stats.read().tokens == 2


def test_bad_shapes_are_named():
    latent, rope, slots, scale = (
        torch.ones(1, 8),
        torch.ones(1, 4),
        torch.tensor([0]),
        torch.ones(1),
    )
    with pytest.raises(ValueError, match=r"cache must be \[slots, 12\]"):
        kvq.write_mla(latent, rope, torch.zeros(2, 16, dtype=E4M3), slots, scale)
    with pytest.raises(ValueError, match=r"must be \[tokens, width\]"):
        kvq.write_mla(latent, rope[None], torch.zeros(2, 12, dtype=E4M3), slots, scale)


@pytest.mark.gpu
@pytest.mark.skipif(not find_spec("vllm"), reason="needs vLLM")
@pytest.mark.parametrize(("name", "fp8"), [("fp8", E4M3), ("fp8_e5m2", E5M2)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_equals_vllms_kernel_on_every_value(dtype, name, fp8):
    importlib.import_module("vllm._C_stable_libtorch")
    latent = every_value(dtype).view(128, 512).cuda()
    rope, slots = latent[:, 100:164].clone(), torch.randperm(160, device="cuda")[:128] - 1
    for value in (1.0, 0.03, 0.7, 1 / 3, 11.0):
        scale = torch.tensor([value], device="cuda")
        ours, theirs = torch.zeros(2, 10, 16, 576, dtype=torch.uint8, device="cuda")
        kvq.write_mla(latent, rope, ours, slots, scale, fp8_dtype=fp8)
        torch.ops._C_cache_ops.concat_and_cache_mla(latent, rope, theirs, slots, name, scale)
        assert_same_bytes(ours, theirs)
