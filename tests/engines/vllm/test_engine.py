"""vLLM's real engine, worker and model runner, on the CPU."""

import functools
import importlib
import os
from contextlib import nullcontext
from importlib.util import find_spec

import pytest
import torch

from support.commands import succeed
from support.models import editing, least_text, save_model, save_model_with_key_offsets
from support.other_weights import fine_tuned_copy, other_keys_copy
from support.processes import forked_after_importing
from support.vllm_faults import plant

pytestmark = pytest.mark.skipif(
    not find_spec("vllm") or torch.cuda.is_available(), reason="needs vLLM, and no GPU"
)

in_an_engine = forked_after_importing("support.vllm_on_cpu")
vllm_on_cpu = functools.partial(importlib.import_module, "support.vllm_on_cpu")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model_with_key_offsets(tmp_path_factory.mktemp("model"), num_hidden_layers=2)


@pytest.fixture(scope="module")
def profiles(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("profiles")
    for name, flag in (("fp8", "--recipe=precise"), ("kvq4", "--cache=kvq4")):
        succeed("calibrate", model, flag, "--text", least_text(folder), "-o", folder / name)
    return {name: str(folder / name) for name in ("fp8", "kvq4")}


@in_an_engine
def test_the_flag_alone_attends_and_every_wrapped_method_is_as_expected(model):
    from vllm.v1.worker.gpu_worker import Worker

    from kvq_plugin.engines.vllm import patches

    cpu = vllm_on_cpu()
    engine = cpu.start(model)
    assert cpu.error_over_stock(engine, model) < 1.1
    status = cpu.status_of(engine)
    assert (status.mode, status.warnings, status.recent_window.share) == ("attention", [], 1)

    (worker,) = engine.collective_rpc(lambda worker: worker)
    on_a_gpu = object.__new__(Worker)
    on_a_gpu.model_runner = worker.model_runner
    features = [one for one in vars(patches).values() if isinstance(one, tuple)]
    assert len(features) == 7
    assert [patches.problem(feature, on_a_gpu) for feature in features] == [None] * 7


@pytest.mark.parametrize(("cache", "most"), [("fp8", 0.3), ("kvq4", 1)])
@in_an_engine
def test_the_default_fits_and_serves(model, tmp_path, cache, most):
    os.environ |= {"KVQ_PROFILE": "", "KVQ_PROFILE_DIR": str(tmp_path), "KVQ_RECENT_TOKENS": ""}
    cpu = vllm_on_cpu()
    sizes = {"max_num_batched_tokens": 1024, "max_num_seqs": None, "kv_cache_memory_bytes": 2**22}
    engine = cpu.start(model, kv_cache_dtype=cache, **sizes)
    assert cpu.error_over_stock(engine, model) < most
    status = cpu.status_of(engine)
    assert [(one.attended_by_kvq, bool(one.steps)) for one in status.layers] == [(True, True)] * 2
    assert (status.warnings, status.profile.path.startswith(str(tmp_path))) == ([], True)
    scheduler = engine.llm_engine.engine_core.engine_core.scheduler
    is_limited = scheduler.max_num_active_reqs < scheduler.max_num_running_reqs
    assert (
        is_limited
        == (scheduler.max_num_active_reqs == status.recent_window.requests)
        == (cache == "kvq4")
    )


@in_an_engine
def test_the_default_follows_a_trainers_weights(model, tmp_path):
    from support.vllm_trainer import follow_updates

    os.environ |= {"KVQ_PROFILE": "", "KVQ_PROFILE_DIR": str(tmp_path / "store")}
    follow_updates(vllm_on_cpu().start(model, load_format="dummy"), model, tmp_path, updates=1)
    assert not (tmp_path / "store").exists()


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("pages", "in a chunked prefill, model.layers.1.self_attn.attn does not find its tokens"),
        ("lengths", "in a decode of several tokens, model.layers.1.self_attn.attn differs from"),
        ("mask", "in a prefill, model.layers.1.self_attn.attn differs from the reference"),
        ("requests", "in a reused row, model.layers.1.self_attn.attn differs from the reference"),
        ("metadata", "in a prefill, it did not run in model.layers.1.self_attn.attn"),
    ],
    ids=lambda one: one.split(",")[0],
)
@pytest.mark.newest
@in_an_engine
def test_a_planted_fault_leaves_fp8_to_vllms_kernel(model, profiles, fault, cause):
    os.environ["KVQ_PROFILE"] = profiles["fp8"]
    cpu = vllm_on_cpu()
    with plant(fault):
        engine = cpu.start(model)
        assert cpu.error_over_stock(engine, model) < 0.4
    status = cpu.status_of(engine)
    assert (status.mode, status.recent_window) == ("write", None)
    assert all(cause in layer.attention_reason for layer in status.layers)
    assert cause in status.warnings[-1]
    assert "kvq_attention" not in engine.llm_engine.vllm_config.additional_config


@pytest.mark.parametrize("is_faulty", [False, True])
@pytest.mark.newest
@in_an_engine
def test_vllms_kernel_is_joined_only_if_it_passes_the_self_test(model, profiles, is_faulty):
    os.environ |= {"KVQ_PROFILE": profiles["fp8"], "KVQ_ATTENTION": "joined"}
    cpu = vllm_on_cpu()
    with plant("joined") if is_faulty else nullcontext():
        engine = cpu.start(model, dtype="bfloat16")
        assert cpu.error_over_stock(engine, model) < 0.4
    status = cpu.status_of(engine)
    ways = {(layer.attended_by_kvq, layer.joined_from) for layer in status.layers}
    assert ways == {(True, None if is_faulty else 1)}
    has_fa4 = not importlib.import_module("vllm").__version__.startswith("0.35")
    assert status.layers[0].prefill_joined_from == (16384 if has_fa4 and not is_faulty else None)
    assert ["kernel failed the self-test" in one for one in status.warnings] == [True] * is_faulty


@pytest.mark.newest
@in_an_engine
def test_values_far_smaller_than_the_self_tests_own_do_not_fail_it(tmp_path):
    model = save_model(tmp_path / "model", num_hidden_layers=1)
    with editing(model) as (weights, _):
        weights["model.layers.0.self_attn.v_proj.weight"] *= 1e-3
    succeed("calibrate", model, "--text", least_text(tmp_path), "-o", tmp_path / "profile")
    os.environ["KVQ_PROFILE"] = str(tmp_path / "profile")
    cpu = vllm_on_cpu()
    status = cpu.status_of(cpu.start(model))
    assert (status.mode, status.warnings) == ("attention", [])


@pytest.mark.newest
@in_an_engine
def test_a_planted_fault_stops_kvq4(model, profiles):
    os.environ["KVQ_PROFILE"] = profiles["kvq4"]
    cause = "cannot have a kvq4 cache: kvq's attention failed its self-test: in a reused row"
    with plant("requests"), pytest.raises(ValueError, match=cause):
        vllm_on_cpu().start(model, kv_cache_dtype="kvq4")


@in_an_engine
def test_a_dummy_start_serves_only_the_weights_that_its_profile_suits(model, profiles, tmp_path):
    from vllm import SamplingParams

    os.environ["KVQ_PROFILE"] = profiles["fp8"]
    cpu = vllm_on_cpu()
    engine = cpu.start(model, load_format="dummy")
    assert cpu.status_of(engine).probe_distance is None
    engine.collective_rpc("update_config", args=({"load_config": {"load_format": "auto"}},))

    def load(weights):
        engine.collective_rpc("reload_weights", kwargs={"weights_path": str(weights)})
        return cpu.status_of(engine)

    status = load(model)
    assert (status.probe_distance < 0.01, status.warnings) == (True, [])
    assert cpu.error_over_stock(engine, model) < 0.3

    # The probe leaves cached prefixes as they were.
    (caches,) = engine.collective_rpc(lambda worker: worker.model_runner.kv_caches)
    before = [cache.clone() for cache in caches]
    (warning,) = load(fine_tuned_copy(model, tmp_path / "tuned")).warnings
    assert "It serves, but may gain less" in warning
    assert all(map(torch.equal, before, caches))

    other = other_keys_copy(model, tmp_path / "other", size=300)
    (warning,) = load(other).warnings
    assert "more error than stock FP8" in warning
    assert load(model).warnings == []
    assert cpu.error_over_stock(engine, model) < 0.3
    load(other)
    with pytest.raises(RuntimeError, match="kvq stops the engine: the profile was fitted to other"):
        engine.generate([[1, 2]], SamplingParams(max_tokens=1))
