"""The attention that a model runs while it is fitted."""

import pytest
import torch

from kvq_plugin.engines.live.attention import attend
from kvq_plugin.ops.attention.softmax import Softmax


@pytest.mark.parametrize(("group", "value_size"), [(1, 16), (3, 16), (2, 8)])
def test_a_window_that_hides_nothing_changes_nothing(group, value_size):
    torch.manual_seed(0)
    q, k = torch.randn(1, 2 * group, 40, 16), torch.randn(1, 2, 40, 16)
    v = torch.randn(1, 2, 40, value_size)
    plain = Softmax(0.3, None, None, None)
    windowed = attend(plain._replace(sliding_window=40), q, k, v)
    torch.testing.assert_close(attend(plain, q, k, v), windowed)
