"""One launch must give what an MLA layer's prefill gets from PyTorch."""

import pytest
import torch

from kvq_plugin.shaping.latent import LatentShaping, rows_of
from kvq_plugin.shaping.latent_op import shape_latent
from support.tensors import assert_same_bytes


def parts_of(device, dtype, tokens, heads, latent, rope):
    """With the strides that vLLM gives, and padding after the new rows."""
    absorbed = torch.randn(heads, tokens, latent).to(device, dtype).transpose(0, 1)
    query = torch.randn(tokens, heads, 24 + rope).to(device, dtype)
    key = torch.randn(tokens + 2, 1, 8 + latent + rope).to(device, dtype)
    return (absorbed, query[..., 24:]), key.split([8, latent, rope], -1)[1:]


def shaping_of(rope, gain):
    return LatentShaping(torch.randn(rope), *torch.full((3, 1), gain))


@pytest.mark.sanitizer
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("sizes", [(1, 16, 512, 64), (37, 5, 256, 8), (0, 4, 512, 24)], ids=str)
def test_matches_the_shaping_of_prefill(device, dtype, sizes):
    query, key = parts_of(device, dtype, *sizes)
    for shaping in (None, shaping_of(sizes[-1], 0.25).to(device)):
        found_query, rows = shape_latent(query, key, shaping)
        joined = torch.cat(query, -1)
        assert_same_bytes(found_query, shaping.shape_query(joined) if shaping else joined)
        assert_same_bytes(rows, rows_of(*key, shaping))


@pytest.mark.gpu
def test_the_kernel_rounds_any_gain_as_the_reference_does():
    query, key = parts_of("cpu", torch.float32, 9, 4, 256, 32)
    shaping = shaping_of(32, 0.3)
    on_gpu = [tuple(x.cuda() for x in parts) for parts in (query, key)]
    found = shape_latent(*on_gpu, shaping.to("cuda"))
    for actual, expected in zip(found, shape_latent(query, key, shaping), strict=True):
        assert_same_bytes(actual.cpu(), expected)


def test_bad_arguments_are_named(device):
    query, key = parts_of(device, torch.float16, 2, 4, 256, 32)
    with pytest.raises(ValueError, match=r"bias must be a contiguous float32 \[32\]"):
        shape_latent(query, key, shaping_of(16, 1.0).to(device))
    with pytest.raises(ValueError, match=r"must be \[2, 4, 32\], not \[2, 4, 16\]"):
        shape_latent((query[0], query[1][..., :16]), key, None)
    with pytest.raises(ValueError, match="must have the dtype of latent"):
        shape_latent(query, (key[0], key[1].float()), None)
