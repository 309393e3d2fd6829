"""What each way of storing a moment promises."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kvq_plugin.training import adamw_moments as codecs

NO_NOISE, MOST_NOISE = torch.tensor(0), torch.tensor(2**32 - 1)


def round_trip_on_grid(x, noise):
    codes, grid = codecs.encode_on_grid(x, noise)
    assert codecs.are_grids(grid)
    return codecs.decode_on_grid(codes, grid)


def round_trip_in_e4m3(x, noise):
    return codecs.decode_e4m3(*codecs.encode_dithered(x, noise))


@given(st.floats(-90, 120), st.floats(0, 31), st.integers(0, 2**16))
def test_a_grid_brackets_each_value_as_tightly_as_the_range_allows(top, octaves, seed):
    torch.manual_seed(seed)
    x = (top - octaves * torch.rand(1, 128)).exp2() * (torch.rand(128) < 0.9)
    below, above = round_trip_on_grid(x, NO_NOISE), round_trip_on_grid(x, MOST_NOISE)
    assert ((below <= x) & (x <= above)).all()
    assert (above - below <= x * min(octaves / 60 + 2**-17, 1 / 8)).all()


def test_only_zero_rounds_to_zero_on_a_grid():
    x = torch.logspace(0, -44, 128)[None]
    stored = round_trip_on_grid(x, NO_NOISE)
    assert stored.min() > 2**-32
    assert (stored >= x * 7 / 8).all()


@pytest.mark.parametrize(
    ("round_trip", "x"),
    [
        (round_trip_on_grid, torch.logspace(-8, 0, 128)),
        (round_trip_in_e4m3, torch.logspace(-5, 0, 128) * torch.tensor([1, -1]).repeat(64)),
    ],
)
def test_dither_averages_out_over_time(round_trip, x):
    noise = torch.stack([codecs.dither(torch.arange(128), step) for step in range(1, 1001)])
    mean = round_trip(x.expand(1000, 128).contiguous(), noise).mean(dim=0)
    torch.testing.assert_close(mean, x, rtol=0.005, atol=0)


@pytest.mark.parametrize("noise", [NO_NOISE, MOST_NOISE])
def test_dither_leaves_every_e4m3_value_alone(noise):
    codes = torch.arange(256).to(torch.uint8).view(2, 128)
    expected = codes.masked_fill(codes == 0xFF, 0x7F)
    x = codecs.decode_e4m3(codes, torch.tensor(0.37))
    assert torch.equal(codecs.encode_dithered(x, noise)[0], expected)
