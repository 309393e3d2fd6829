"""A fit that is spread over ranks, each of which sees only its own layers and heads."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from kvq_plugin.engines.live.attention import attend
from kvq_plugin.fit import absmax
from kvq_plugin.fit.moments import MomentSums
from kvq_plugin.fit.settings import Settings
from kvq_plugin.ops.attention.softmax import Softmax
from kvq_plugin.profile.identity import ModelIdentity
from kvq_plugin.profile.profile import Recipe
from kvq_plugin.sources.protocol import Attend, Ranks
from support.attention import exact_attention

ATTEND = Attend(lambda q, k, v: q, scaling=None, window=None, ignores_a_common_shift=True)


class Threads(Ranks):
    """Four ranks over two KV heads, so each head has two copies."""

    def __init__(self, rank, board, barrier):
        self.rank, self._board, self._barrier = rank, board, barrier

    def gather(self, value):
        self._board[self.rank] = value
        self._barrier.wait()
        values = list(self._board)
        self._barrier.wait()
        return values

    def copies(self, layer, tensor):
        return torch.stack(self.gather(tensor)[self.rank // 2 * 2 :][:2])

    def first_head(self, layer):
        return self.rank // 2


def on_four_ranks(action, q, k, v):
    board, barrier = [None] * 4, threading.Barrier(4, timeout=60)

    def run(rank):
        own = q.chunk(4, dim=1)[rank], k[:, [rank // 2]], v[:, [rank // 2]]
        return action(Threads(rank, board, barrier), *own)

    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(run, range(4)))


def random_layer():
    q, k, v = (torch.randn(1, heads, 40, 16) for heads in (8, 2, 2))
    return q * torch.arange(1, 9).view(8, 1, 1), k * torch.tensor([1, 30]).view(2, 1, 1), v


def test_copies_of_a_head_add_up_to_its_moments():
    def means(ranks, q, k, v):
        sums = MomentSums()
        sums.add(q, k, v, ATTEND)
        return sums.means(lambda tensor: ranks.copies(0, tensor))

    layer = random_layer()
    whole = means(Ranks(), *layer)
    for rank, part in enumerate(on_four_ranks(means, *layer)):
        for ours, theirs in zip(vars(part).values(), vars(whole).values(), strict=True):
            torch.testing.assert_close(ours[0], theirs[rank // 2], rtol=1e-3, atol=1e-3)


def test_every_rank_gets_the_scales_of_the_whole_model():
    def scales(ranks, q, k, v):
        maxima = absmax.Maxima()
        maxima(5, q, k, v, ATTEND)
        model = SimpleNamespace(ranks=ranks, identity=ModelIdentity())
        profile = maxima.profile(model, Settings(), Recipe(name="absmax"), {})
        return {name: one.tolist() for name, one in profile.layers[5].items()}

    layer = random_layer()
    assert on_four_ranks(scales, *layer) == [scales(Ranks(), *layer)] * 4


@pytest.mark.parametrize("options", [(None, None, None), (50, 3.0, torch.arange(6.0))])
def test_the_attention_that_stands_for_an_engines_is_exact(options):
    softmax = Softmax(0.3, *options)
    q, k, v = (torch.randn(600, heads, 16) for heads in (6, 2, 2))
    found = attend(softmax, *(x.transpose(0, 1)[None] for x in (q, k, v)))
    expected = exact_attention(q, k, v, *softmax)
    torch.testing.assert_close(found[0], expected.float(), rtol=1e-4, atol=1e-5)
