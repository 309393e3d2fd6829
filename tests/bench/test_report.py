import pytest

from kvq_plugin.bench import matrices, plot, report
from kvq_plugin.bench.results import (
    COMPILED,
    FA4,
    KVQ,
    KVQ4,
    KVQ_PRECISE,
    KVQ_STATS,
    SGLANG,
    VLLM,
    VLLM_TRITON,
    XQA,
    Measurement,
    Results,
    Throughput,
)
from kvq_plugin.bench.targets import judge
from kvq_plugin.bench.timing import Timing


def judged(suite, rows, times):
    timings = {name: Timing(time, 0.0) for name, time in times.items()}
    measurement = Measurement(suite, "8x128", rows, 200_000_000, timings)
    results = Results("A card", {"kvq": "1"}, 2e12, {}, [measurement])
    results.verdicts = judge(results)
    return results


def outcomes(results):
    return [verdict.met for verdict in results.verdicts]


@pytest.mark.parametrize(
    ("times", "expected"),
    [
        ((110, 115, 440, 200, 107), [True, True, True, True]),
        ((112, 118, 440, 200, 107), [False, False, False, False]),
    ],
)
def test_large_writes_are_judged_against_each_target(times, expected):
    names = (KVQ, KVQ_STATS, VLLM, VLLM_TRITON, SGLANG)
    assert outcomes(judged("write", 32768, dict(zip(names, times, strict=True)))) == expected


def test_small_writes_may_spend_three_tenths_of_a_microsecond_on_stats():
    assert outcomes(judged("write", 256, {KVQ: 1.0, KVQ_STATS: 1.29}))[-1] is True
    assert outcomes(judged("write", 256, {KVQ: 1.0, KVQ_STATS: 1.31}))[-1] is False


def test_small_per_token_calls_must_beat_vllm_and_large_ones_match_it():
    assert outcomes(judged(matrices.TOKEN, 256, {KVQ: 1.0, VLLM: 1.19})) == [False, True]
    assert outcomes(judged(matrices.TOKEN, 2048, {KVQ: 1.04, VLLM: 1.0})) == [False]


@pytest.mark.parametrize(
    ("ours", "compiled", "met"), [(196, 196, True), (197, 257, True), (197, 256, False)]
)
def test_channel_scales_may_meet_either_target(ours, compiled, met):
    assert outcomes(judged(matrices.CHANNEL, 64, {KVQ: ours, COMPILED: compiled})) == [met]


def test_the_slowest_variant_is_held_to_the_limit():
    assert outcomes(judged(matrices.FP4, 32768, {KVQ: 101, "kvq DGE": 111})) == [True]
    assert outcomes(judged(matrices.FP4, 32768, {KVQ: 101, "kvq DGE": 112})) == [False]


def test_a_target_is_not_judged_without_all_its_peers():
    results = judged("dynamic", 16, {KVQ: 1.0, VLLM: 9.0})
    assert outcomes(results) == [None]
    assert "not judged: a peer is missing" in report.markdown(results)


def test_report_shows_times_misses_and_spread():
    results = judged("dynamic", 2048, {KVQ: 13.0, VLLM: 17.0, SGLANG: 16.0})
    results.serving = [Throughput("batch 1", {VLLM: [150.0, 152.0, 151.0]})]
    text = report.markdown(results)
    assert "| 2,048 | 13.00 | 17.00 | 16.00 | 100.00 |" in text
    assert "| 1.40 | 1.231 | 8x128, 2,048 | **missed** in 1 of 1 |" in text
    assert "| batch 1 | 151.0 (150.0 to 152.0) |" in text
    assert plot.png(results).startswith(b"\x89PNG")


def test_precise_must_keep_99_percent_of_stocks_throughput():
    results = judged("shape", 1, {KVQ: 4.0})
    results.serving = [
        Throughput("batch 1", {VLLM: [100.0], KVQ_PRECISE: [rate]}) for rate in (99.1, 98.9)
    ]
    assert [verdict.met for verdict in judge(results)] == [True, False]


@pytest.mark.parametrize(
    ("rows", "times", "expected"),
    [
        (4, {FA4: 97, XQA: 120, KVQ4: 57}, [True, True]),
        (4, {FA4: 97, XQA: 96, KVQ4: 58}, [False, False]),
        (16, {FA4: 97, KVQ4: 69}, [True, True]),
        (64, {FA4: 77, KVQ4: 200}, [True]),
        (64, {FA4: 76, KVQ4: 200}, [False]),
        (32, {KVQ4: 50}, [None, None]),
    ],
)
def test_attention_is_judged_by_its_rows_against_the_faster_peer(rows, times, expected):
    timings = {name: Timing(time, 0.0) for name, time in (times | {KVQ: 100}).items()}
    one = Measurement("attention", f"heads of 128, {rows} rows", 2**18, 1, timings, "32 x 8,192")
    assert [verdict.met for verdict in judge(Results("", {}, 1, {}, [one]))] == expected


def test_each_contender_is_held_to_a_scenarios_own_target():
    results = judged("shape", 1, {KVQ: 4.0})
    results.serving = [
        Throughput("decode", {VLLM: [100.0], KVQ: [111.0], KVQ_PRECISE: [109.0]}, 1.1)
    ]
    assert [verdict.met for verdict in judge(results)] == [True, False]
