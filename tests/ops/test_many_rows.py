"""More than eight query rows in a batch that fills the card."""

import pytest
import torch

from support.attention import assert_close, random_batch, write
from support.tensors import E4M3, KVQ4

pytestmark = pytest.mark.parametrize("fp8", [E4M3, KVQ4], ids=["fp8", "kvq4"])


def with_logits(logits, rows, fp8, device):
    """The first query row has about these logits. The others have shares of them, down to -1."""
    shape = {"heads": 8, "group": rows, "size": 64, "dtype": torch.float32}
    batch = random_batch([len(logits)], **shape, fp8=fp8, device=device)
    direction, logits = torch.randn(64, device=device).sign(), logits.to(device)
    keys = (logits / logits.abs().max())[:, None, None].expand(-1, 8, 1) * direction
    slots = batch.slots(0, torch.arange(len(logits), device=device))
    write(
        [keys.half(), torch.rand_like(keys).half()], batch.caches, batch.steps, slots, batch.scales
    )
    shares = torch.linspace(1, -1, rows, device=device).repeat(8)[:, None]
    batch.query[:] = shares * direction * logits.abs().max() / 8
    return batch


@pytest.mark.sanitizer
@pytest.mark.parametrize("rows", [16, 32, 64])
def test_logits_that_keep_rising(device, fp8, rows):
    batch = with_logits(torch.linspace(0, 40, 3000), rows, fp8, device)
    assert_close(batch.attend(), batch.exact())


def test_a_long_tail_under_one_peak(device, fp8):
    batch = with_logits(torch.zeros(16384).index_fill(0, torch.tensor(0), 12), 16, fp8, device)
    assert_close(batch.attend(), batch.exact())


def test_logits_too_large_for_their_differences(device, fp8):
    batch = with_logits(torch.zeros(500).index_fill(0, torch.tensor(321), 1e12), 16, fp8, device)
    assert_close(batch.attend(), batch.exact())


def test_a_row_whose_first_stage_is_all_hidden(device, fp8):
    batch = random_batch([400] * 4, tokens=140, group=1, fp8=fp8, device=device)
    assert_close(batch.attend(sliding_window=3), batch.exact(sliding_window=3))


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [12, 32, 64])
@pytest.mark.parametrize(
    "lengths", [[20000, 0, 3, 9000], [200, 0, 1, 65] * 70], ids=["long", "many"]
)
def test_large_batches(fp8, lengths, rows):
    batch = random_batch(lengths, heads=4, group=rows // 4, tokens=4, fp8=fp8, device="cuda")
    assert_close(batch.attend(), batch.exact())
