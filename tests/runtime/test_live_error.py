"""The sampled error: its measure, its budget, and what it keeps."""

import gc
import weakref
from dataclasses import replace

import pytest
import torch

import kvq_plugin as kvq
from kvq_plugin.bench.shape import random_shaping
from kvq_plugin.engines.settings import sampling_percent
from kvq_plugin.formats.fp8 import format_of
from kvq_plugin.formats.kvq4 import KVQ4
from kvq_plugin.runtime import sampler as sampling
from kvq_plugin.runtime.merge import merge
from kvq_plugin.runtime.sampler import LayerSampler, Sampler
from kvq_plugin.runtime.sharding import HeadShard
from kvq_plugin.runtime.worker_report import SampledError
from kvq_plugin.shaping.cache_error import TOKENS, squared_error
from kvq_plugin.shaping.round_trip import Storage, round_trip
from kvq_plugin.shaping.tables import ShapingTables
from support.commands import succeed
from support.deployments import worker_report
from support.tensors import E4M3, E5M2

SCALE = 0.125


def rows(device="cpu", value_size=64):
    shapes = ((4, 64), (2, 64), (2, value_size))
    return [torch.randn(TOKENS, *shape, device=device).bfloat16() for shape in shapes]


def by_definition(given, stored):
    keys, values = [], []
    for head in range(4):
        (q, k, v), (q2, k2, v2) = (
            [x[:, head * x.shape[1] // 4].double() for x in side] for side in (given, stored)
        )
        weights = (q @ k.T * SCALE).softmax(-1)
        for weight, shift in zip(weights, (q2 @ k2.T - q @ k.T) * SCALE, strict=True):
            keys.append(weight @ shift.square() - (weight @ shift).square())
        values.append((weights @ (v2 - v)).square().sum() / (weights @ v).square().sum())
    return [float(torch.stack(one).mean()) for one in (keys, values)]


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
def test_the_error_of_fp8_is_as_defined(device, dtype):
    q, k, v = rows(device, value_size=32)
    k = k + 20  # It costs precision, but is itself no error.
    one = torch.ones(1, device=device)
    found = squared_error(q, k, v, Storage(format_of(dtype), one, one, None), SCALE).tolist()
    assert found == pytest.approx(by_definition((q, k, v), (q, k.to(dtype), v.to(dtype))))


def test_the_error_of_kvq4_is_as_defined(device):
    given, scales = rows(device), (torch.ones(1, device=device),) * 2
    tables = ShapingTables.of(random_shaping(2, 64), device)
    found = squared_error(*given, Storage(KVQ4, *scales, tables), SCALE).tolist()
    stored = round_trip(*given, Storage(KVQ4, *scales, tables))[:3]
    assert found == pytest.approx(by_definition(given, stored), rel=0.02)


def offer(sampler, layer, given=None, slot=1):
    """Whether it took a sample."""
    own, device = LayerSampler(sampler, layer, format_of(E4M3), None), sampler.totals.device
    if is_due := bool(own.rows_due(100)):
        slots, one = torch.full((TOKENS,), slot, device=device), torch.ones(1, device=device)
        own.take(*(given or rows(device)), slots, (one, one), SCALE)
    return is_due


def test_layers_take_turns_within_the_share_of_time(monkeypatch):
    now = [0.0]

    def in_a_millisecond(*arguments):
        now[0] += 0.001
        return squared_error(*arguments)

    monkeypatch.setattr(sampling.time, "monotonic", lambda: now[0])
    monkeypatch.setattr(sampling, "squared_error", in_a_millisecond)
    sampler = Sampler(4, 0.25, torch.device("cpu"))
    assert sampler.rows_due(0, TOKENS - 1) is None
    for _ in range(1200):  # Layer 3 is never called, and holds up no other.
        now[0] += 0.01
        for layer in range(3):
            offer(sampler, layer)
    # One free sample each, and then 0.25% of 12 seconds, less the wait for a step.
    assert [one.samples for one in sampler.errors()] == [11, 11, 10, 0]
    sampler.reset()
    assert [offer(sampler, layer) for layer in (0, 1, 0)] == [True, True, False]


def test_padding_and_nan_count_for_nothing_and_no_input_is_kept(device):
    sampler, (q, k, v) = Sampler(4, 1, torch.device(device)), rows(device)
    assert offer(sampler, 0, slot=0)
    assert offer(sampler, 1, slot=-1)
    assert offer(sampler, 2, (q, k * torch.nan, v))
    assert offer(sampler, 3, (q, k, v))
    assert [one.samples for one in sampler.errors()] == [0, 0, 0, 1]
    inputs = [weakref.ref(x) for x in (q, k, v)]
    del q, k, v
    gc.collect()
    assert [one() for one in inputs] == [None] * 3


@pytest.mark.gpu
def test_a_sample_never_waits_for_the_gpu_and_never_enters_a_graph():
    sampler, given = Sampler(3, 1, torch.device("cuda")), rows("cuda")
    offer(sampler, 0, given)
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert offer(sampler, 1, given)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        given[0].zero_()
        assert not offer(sampler, 2, given)


def test_ranks_are_averaged_and_compared_with_the_fit():
    reports = [
        worker_report(
            {0: [1]},
            shard=HeadShard(rank, 1, 2),
            sampled_error=SampledError(samples=2, squares=squares),
            expected_error=(0.1, 0.02),
        )
        for rank, squares in enumerate([(0.1**2, 0.02**2), (0.7**2, 0.02**2)])
    ]
    status = merge(reports).status
    error = status.layers[0].live_error
    assert (error.samples, error.key, error.value, error.drift) == (4, 0.5, 0.02, 5)
    assert status.error_drift == 5
    assert merge([worker_report({0: [1, 1]})]).status.error_drift is None


def test_a_profile_keeps_what_its_fit_measured(tiny_model, tmp_path):
    from kvq_plugin.profile.digest import digest

    succeed("calibrate", tiny_model, "-o", tmp_path / "p")
    profile = kvq.load_profile(tmp_path / "p")
    assert list(profile.expected_error) == [0, 1, 2]
    # E4M3 rounds a value by about 2.7%, and less of that is left in a mean of values.
    assert all(0.015 < one.value < 0.03 for one in profile.expected_error.values())
    assert digest(replace(profile, expected_error={})) == digest(profile)


@pytest.mark.parametrize("text", ["-1", "101", "nan", "1%", "off"])
def test_a_bad_share_is_refused(text, monkeypatch):
    monkeypatch.setenv("KVQ_SAMPLING_PERCENT", text)
    with pytest.raises(ValueError, match="from 0 to 100"):
        sampling_percent()
