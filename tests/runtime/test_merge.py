import pytest
import torch

from kvq_plugin.admin import metrics
from kvq_plugin.formats.fp8 import format_of
from kvq_plugin.profile.profile import LayerScales
from kvq_plugin.runtime.merge import merge
from kvq_plugin.runtime.profiles import live_profile
from kvq_plugin.runtime.sharding import HeadShard, scales_for_rank
from kvq_plugin.runtime.worker_report import WindowState
from support.deployments import snapshot, worker_report
from support.tensors import E4M3, E5M2, FNUZ


@pytest.mark.parametrize(
    ("ranks", "local", "total", "firsts"),
    [
        (1, 8, 8, [0]),
        (4, 2, 8, [0, 2, 4, 6]),
        (4, 1, 4, [0, 1, 2, 3]),
        (8, 1, 2, [0] * 4 + [1] * 4),
    ],
)
def test_each_rank_takes_its_own_heads(ranks, local, total, firsts):
    scales = LayerScales(torch.arange(total) + 1.0, torch.tensor([0.5]))
    for rank, first in enumerate(firsts):
        shard = HeadShard.of_rank(rank, ranks, local, total)
        mine = scales_for_rank(scales, shard, per_head=True, format=format_of(E4M3))
        assert mine.k_scale.tolist() == list(range(first + 1, first + 1 + local))
        assert mine.v_scale.tolist() == [0.5]
        assert scales_for_rank(
            scales, shard, per_head=False, format=format_of(E4M3)
        ).k_scale.tolist() == [total]


@pytest.mark.parametrize(("dtype", "factor"), [(E4M3, 1), (E5M2, 1), (FNUZ, 2)], ids=str)
def test_a_scale_is_doubled_once_for_fnuz(dtype, factor):
    stored = LayerScales(*(torch.tensor([0.25]) for _ in "kvq"))
    for _ in range(2):
        applied = scales_for_rank(
            stored, HeadShard(0, 1, 1), per_head=True, format=format_of(dtype)
        )
        assert [scale.item() for _, scale in applied.items()] == [0.25 * factor] * 3


def test_a_live_profile_from_fnuz_is_in_e4m3s_terms():
    assert live_profile(snapshot(cache_format="float8_e4m3fnuz")).layers[0].q_scale.item() == 1.0


def test_replicas_add_up_and_copies_of_a_head_do_not():
    reports = [
        worker_report({layer: [value]}, shard=HeadShard(head, 1, 2), replica=replica)
        for replica, value in (("0", 300), ("1", 400))
        for layer in (5, 2)  # two pipeline stages
        for head in (0, 0, 1, 1)
    ]
    merged = merge(reports)
    assert [layer.index for layer in merged.scales.layers] == [2, 5]
    for layer in merged.scales.layers:
        assert layer.tokens == 2
        assert [(head.head, head.amax, head.clipped) for head in layer.k] == [
            (0, 400, 8),
            (1, 400, 8),
        ]


def test_workers_that_did_not_answer_are_a_warning():
    state, counters = worker_report({0: [1, 1]})
    state.workers = 4
    assert merge([(state, counters)]).status.warnings == ["this server reaches 1 of 4 workers"]


def test_a_layer_never_observed_is_named():
    with pytest.raises(ValueError, match=r"layer 7 \(layers.7.attn\) has not been observed"):
        live_profile(merge([worker_report({0: [1, 1], 7: None})]))


def test_a_replica_counts_as_its_worker_with_the_fewest_windows_and_replicas_add_up():
    reports = []
    for replica, requests, steps in (("0", 8, 90), ("0", 7, 80), ("1", 8, 100)):
        reports.append(worker_report({0: [1, 1]}, replica=replica))
        reports[-1][0].recent_window = WindowState(
            tokens=32, requests=requests, bytes=1, request_steps=100, steps_with_window=steps
        )
    merged = merge(reports)
    assert (merged.status.recent_window.requests, merged.status.recent_window.share) == (7, 0.9)
    assert b"kvq_window_steps_total 180.0" in metrics.render(merged)
    assert merge([worker_report({0: [1, 1]})]).status.recent_window is None
