"""kvq4 caches for the tests, and a reader that follows docs/reference/profiles.md alone."""

import torch

from kvq_plugin.formats import kvq4
from kvq_plugin.formats.kvq4 import KVQ4

LAYOUTS = ("vllm", "nhd")


def empty_cache(pages, page_size, heads, size, layout="vllm", device="cpu"):
    """K's codes, V's codes and the steps, which are NaN."""
    if layout == "vllm":
        shape = (pages, heads, page_size * (size + 4))
        return kvq4.split_pages(torch.full(shape, 0xFF, dtype=torch.uint8, device=device), size)
    codes = torch.full((pages, page_size, heads, size), 0xFF, dtype=torch.uint8, device=device)
    return *codes.chunk(2, dim=-1), codes.new_zeros(*codes.shape[:3], 2).half().fill_(torch.nan)


def write_unshaped(rows, caches, steps, slots, scales):
    places = (slots // steps.shape[1], slots % steps.shape[1])
    for side in range(2):
        x = KVQ4.normalize(rows[side], scales[side].reshape(-1, 1), side)
        step = kvq4.vector_scale_of(x)
        caches[side][places], steps[..., side][places] = KVQ4.encode(x, step), step[..., 0]


def levels_of(codes):
    nibbles = torch.stack([codes % 16, codes // 16], dim=-1).flatten(-2).double()
    is_negative = nibbles[..., torch.arange(nibbles.shape[-1]) ^ 2] >= 8
    return (nibbles % 8 + 0.5) * (1 - 2 * is_negative)


def rotation(size):
    block = torch.ones(1, 1, dtype=torch.float64)
    while len(block) < 64 and size % (2 * len(block)) == 0:
        block = torch.kron(block.new_tensor([[1, 1], [1, -1]]), block) / 2**0.5
    return torch.block_diag(*[block] * (size // len(block)))


def read(caches, steps, slots, scales):
    """K and V in fp64."""
    places = (slots // steps.shape[1], slots % steps.shape[1])
    key, value = (
        levels_of(caches[side][places]) * steps[places][..., side, None] * scale.reshape(-1, 1)
        for side, scale in enumerate(scales)
    )
    return key, value @ rotation(value.shape[-1]).to(value.device)


def as_in_the_window(rows, scales):
    return torch.stack(
        [KVQ4.as_recent(rows[side], scales[side].reshape(-1, 1), side) for side in (0, 1)]
    )
