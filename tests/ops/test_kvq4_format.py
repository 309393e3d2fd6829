import pytest
import torch

from kvq_plugin.formats import kvq4
from kvq_plugin.formats.kvq4 import KVQ4
from support.kvq4 import levels_of, rotation


def round_trip(x):
    step = kvq4.vector_scale_of(x)
    return KVQ4.decode(KVQ4.encode(x, step), step, torch.float32)


def test_layout_1_is_these_bytes():
    levels = torch.tensor([0.5, -1.5, 2.5, 3.5, -4.5, 5.5, 6.5, -7.5])
    assert kvq4.pack(levels).tolist() == [0x10, 0xB2, 0xD4, 0x7E]
    pages = torch.arange(2 * (64 + 4), dtype=torch.uint8).view(1, 1, -1)
    keys, values, steps = kvq4.split_pages(pages, 64)
    starts = [one.view(torch.uint8)[0, :, 0, 0].tolist() for one in (keys, values, steps)]
    assert (kvq4.LAYOUT_VERSION, starts) == (1, [[0, 64], [32, 96], [128, 132]])


def test_every_word_is_read_as_documented_and_written_back():
    codes = torch.arange(2**16).to(torch.int16).view(torch.uint8).view(-1, 2)
    assert torch.equal(kvq4.unpack(codes).double(), levels_of(codes))
    assert torch.equal(kvq4.pack(kvq4.unpack(codes)), codes)


@pytest.mark.parametrize("size", range(64, 257, 8))
def test_each_head_size_takes_at_most_four_and_a_quarter_bits_and_has_a_rotation(size):
    assert 8 * KVQ4.bytes_per_head(size) / size <= 4.25
    x = torch.randn(3, size)
    torch.testing.assert_close(kvq4.rotate(x), x @ rotation(size).float())
    torch.testing.assert_close(kvq4.rotate(kvq4.rotate(x)), x)


def test_a_bell_curve_loses_about_what_the_best_16_even_levels_do():
    x = torch.randn(2000, 128) * torch.logspace(-2, 2, 2000)[:, None]
    assert 0.09 < ((round_trip(x) - x).norm(dim=1) / x.norm(dim=1)).mean() < 0.11


def test_a_lone_peak_keeps_70_percent():
    x = torch.eye(256) * 100
    assert round_trip(x).diagonal().tolist() == pytest.approx([70] * 256, rel=1e-3)


def test_the_windows_levels_clip_nothing():
    x = torch.randn(500, 72) ** 3
    low, high, step = kvq4.encode_finely(x)
    assert ((kvq4.decode_finely(low, high, step) - x).abs() <= 0.57 * step).all()
