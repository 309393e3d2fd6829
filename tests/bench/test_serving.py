"""The engine suites, over an engine that only answers."""

import contextlib
from types import SimpleNamespace

import pytest

from kvq_plugin.bench import contenders, report, serving
from kvq_plugin.bench.results import KVQ, KVQ_POLLED, SGLANG, VLLM, Results, Throughput
from kvq_plugin.bench.targets import judge


@pytest.fixture
def layer(monkeypatch):
    layer = SimpleNamespace(name="layer 0", index=0, reason=None, steps=[], attended_by_kvq=True)

    def started(_, environment, __):
        def call(method, *arguments):
            if method == "kvq_layers":
                return [] if environment["KVQ_DISABLE"] == "1" else [layer]
            return 98.0 if arguments[3:] else 100.0

        return contextlib.nullcontext(call)

    monkeypatch.setattr(contenders, "started", started)
    monkeypatch.setattr(contenders, "write_profile", lambda *_, **__: "profile")
    return layer


def test_polling_is_judged_against_the_same_engine_unpolled(layer):
    results = Results("A card", {}, 2e12, {}, serving=list(serving.measure()))
    assert list(results.serving[0].tokens_per_second) == [VLLM, KVQ, KVQ_POLLED]
    assert [(one.measured, one.met) for one in judge(results)] == [(0.98, False)] * 2


def test_an_engine_that_fell_back_is_not_timed(layer):
    with pytest.raises(RuntimeError, match="does not apply its profile in layer 0"):
        next(serving.measure(is_precise=True))
    layer.reason = "another backend"
    with pytest.raises(RuntimeError, match="does not write kvq's cache: another backend"):
        next(serving.measure())


def test_sglang_is_the_baseline_of_its_own_scenarios():
    run = Throughput("prefill", {SGLANG: [100.0], KVQ: [98.0]}, required=0.97)
    results = Results("A card", {}, 2e12, {}, serving=[run])
    assert [(one.measured, one.met) for one in judge(results)] == [(0.98, True)]
    assert "## SGLang, tokens a second" in report.markdown(results)
