from dataclasses import replace

import pytest

from kvq_plugin.formats.fp8 import E4M3
from kvq_plugin.formats.kvq4 import KVQ4
from kvq_plugin.runtime.attention.window_size import window_size
from kvq_plugin.runtime.facts import BackendFacts, LayerFacts, WorkerFacts
from kvq_plugin.runtime.sharding import HeadShard

GIB = 2**30
DEFAULTS = WorkerFacts(
    config={},
    max_model_len=32768,
    has_quantized_cache=True,
    recent_tokens=32,
    may_lengthen_window=True,
    may_limit_requests=True,
    max_requests=1024,
)


def layers(count, format=KVQ4, **changes):
    backend, heads = BackendFacts(names=("any",), scaling_backends=()), HeadShard(0, 8, 8)
    shape = {"heads": heads, "head_size": 128, "backend": backend, "format": format}
    return [LayerFacts(name=str(at), index=at, **shape, **changes) for at in range(count)]


@pytest.mark.parametrize(
    ("count", "budget", "changes", "expected"),
    [
        (64, 12 * GIB, {}, (141, 32)),
        (64, 12 * GIB, {"may_limit_requests": False}, (1024, 32)),
        (64, 12 * GIB, {"max_model_len": 512}, (597, 32)),
        (64, GIB, {}, (32, 32)),
        (64, GIB // 8, {}, (15, 32)),
        (32, 55 * GIB, {}, (1024, 32)),
        (32, 110 * GIB, {}, (1024, 64)),
        (32, 55 * GIB, {"max_requests": 256}, (256, 128)),
        (32, 55 * GIB, {"max_requests": 256, "may_lengthen_window": False}, (256, 32)),
    ],
)
def test_kvq4_has_windows_for_what_can_run(count, budget, changes, expected):
    assert window_size(replace(DEFAULTS, **changes), layers(count), budget) == expected


@pytest.mark.parametrize("budget", [4, 8, 12, 20, 55, 110, 400])
def test_kvq4_keeps_its_capacity_in_any_cache(budget):
    taken = window_size(DEFAULTS, layers(64), budget * GIB).bytes_in(layers(64))
    assert (1 - taken / (budget * GIB)) * 256 / 132 > 1.84


def test_a_sliding_window_lets_more_requests_fit():
    assert window_size(DEFAULTS, layers(64, sliding_window=128), 4 * GIB) == (332, 32)


def test_fp8_gives_the_windows_a_fixed_share():
    assert window_size(DEFAULTS, layers(32, E4M3), 50 * GIB) == (243, 32)
