"""The start-up hook on SGLang's real model runner, set up for what a CPU cannot serve."""

import contextlib
import copy
from dataclasses import replace
from errno import ENOSPC
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

from kvq_plugin.profile.native import save_profile
from support.models import make_shaped_profile, save_model
from support.sglang_cpu import NEEDS_SGLANG

pytest.importorskip("sglang")

from sglang.benchmark.model_batch import load_model
from sglang.srt.models.gemma4_mtp import Gemma4AssistantForCausalLM
from sglang.srt.plugins import load_plugins
from sglang.srt.runtime_context import SpawnRanks, get_context, publish
from sglang.srt.server_args import PortArgs, ServerArgs
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

from kvq_plugin.engines.live import auto, probing
from kvq_plugin.engines.refit import Refitter
from kvq_plugin.engines.sglang import modes, patches, peers, window, worker
from kvq_plugin.engines.sglang.live import SglangModel
from kvq_plugin.errors import InputError
from kvq_plugin.profile import store

pytestmark = NEEDS_SGLANG


@pytest.fixture(scope="module")
def loaded(tmp_path_factory):
    load_plugins()
    arguments = ServerArgs(
        model_path=str(save_model(tmp_path_factory.mktemp("model"))),
        device="cpu",
        attention_backend="torch_native",
        kv_cache_dtype="fp8_e4m3",
        max_total_tokens=256,
    )
    arguments.resolve_once()
    publish(arguments, role="scheduler", ranks=SpawnRanks(world_rank=0, gpu_id=0))
    return load_model(arguments, PortArgs.init_new(arguments), 0, 0)[0].torch_runner


@pytest.fixture
def runner(loaded, tmp_path, monkeypatch):
    save_profile(make_shaped_profile(), tmp_path / "p")
    monkeypatch.setenv("KVQ_PROFILE", str(tmp_path / "p"))
    monkeypatch.setattr(worker, "runtime", None)
    return copy.copy(loaded)


@contextlib.contextmanager
def overridden(**settings):
    context = get_context()
    before = {name: context.config_leaf(name) for name in settings}
    context.override("test", **settings)
    try:
        yield
    finally:
        context.override("test", **before)


def start(runner):
    worker.start(lambda _: None, runner)
    return worker.runtime.state


def test_trtllm_mha_gets_shaped_keys_and_keeps_its_own_write(runner):
    runner.prefill_attention_backend_str = runner.decode_attention_backend_str = "trtllm_mha"
    layers = start(runner).layers
    assert [bool(layer.transforms) for layer in layers] == [True, True, False]
    assert {layer.reason for layer in layers} == {"trtllm_mha writes the cache without calling kvq"}


def test_another_backend_keeps_its_attention_and_kvq_mode_is_refused(runner, monkeypatch):
    reasons = {layer.attention_fallback_reason for layer in start(runner).layers}
    assert reasons == {
        "kvq attends beside fa3, fa4, flashinfer, triton, trtllm_mha, and not torch_native"
    }
    monkeypatch.setenv("KVQ_ATTENTION", "kvq")
    with pytest.raises(ValueError, match="not torch_native; set KVQ_ATTENTION=auto"):
        start(runner)


@pytest.mark.parametrize(
    ("setting", "reason"),
    [
        ({}, "TorchNativeAttnBackend rearranges each step"),
        ({"speculative_eagle_topk": 4, "speculative_num_draft_tokens": 33}, "more than 32 draft"),
        ({"enable_deterministic_inference": True}, "inference is deterministic"),
        ({"enable_two_batch_overlap": True}, "splits each step"),
        ({"enable_torch_compile": True}, "traces the backend"),
        ({"enable_unified_memory": True}, "unified memory"),
    ],
    ids=str,
)
def test_fa3_keeps_its_attention_where_the_steps_are_not_plain(runner, setting, reason):
    runner.prefill_attention_backend_str = runner.decode_attention_backend_str = "fa3"
    with overridden(**setting):
        assert all(reason in layer.attention_fallback_reason for layer in start(runner).layers)


def test_compact_verification_of_drafts_is_left_to_sglang(runner, monkeypatch):
    monkeypatch.setenv("SGLANG_RAGGED_VERIFY_MODE", "compact")
    assert "compact" not in modes.attention_unsupported_reason(runner, ("fa3",))
    runner.spec_algorithm = SpeculativeAlgorithm.DSPARK
    assert "MODE=compact adds padding" in modes.attention_unsupported_reason(runner, ("fa3",))


@pytest.fixture
def default(runner, monkeypatch, tmp_path):
    """No variable is set. A made-up profile saves the time of each fit."""
    monkeypatch.delenv("KVQ_PROFILE")
    monkeypatch.setenv("KVQ_PROFILE_DIR", str(tmp_path / "store"))
    monkeypatch.setattr(auto, "fit", fit := Mock(return_value=make_shaped_profile()))
    return fit


def test_the_default_is_fitted_once_for_every_shorter_context(runner, default, monkeypatch):
    paths = []
    for context in (512, 512, 128, 1024, 1024, 256):
        monkeypatch.setattr(runner.model_config, "context_len", context)
        made = make_shaped_profile()
        recipe = made.recipe.model_copy(update={"max_model_len": context})
        default.return_value = replace(made, recipe=recipe)
        paths.append(start(runner).profile.path)
    assert [path == paths[0] for path in paths] == [True, True, True, False, False, True]
    assert default.call_count == 2


@pytest.mark.parametrize("fault", ["unwritable", "full", "damaged"])
def test_a_bad_store_stops_auto_but_not_the_default(runner, default, monkeypatch, tmp_path, fault):
    if fault == "unwritable":
        (tmp_path / "store").touch()
    elif fault == "full":
        monkeypatch.setattr(store, "save_profile", Mock(side_effect=OSError(ENOSPC, "No space")))
    else:
        Path(start(runner).profile.path).write_bytes(b"damaged")
    state = start(runner)
    assert (state.profile.path, bool(state.layers[0].transforms)) == ("a profile in memory", True)
    assert "keeps its profile in memory" in state.warnings[0]
    monkeypatch.setenv("KVQ_PROFILE", "auto")
    with pytest.raises(ValueError, match="store"):
        start(runner)


def test_a_failed_fit_stops_auto_but_not_the_default(runner, default, monkeypatch):
    default.side_effect = torch.OutOfMemoryError("out of memory")
    state = start(runner)
    assert (state.profile, "out of memory" in state.warnings[0]) == (None, True)
    monkeypatch.setenv("KVQ_PROFILE", "auto")
    with pytest.raises(torch.OutOfMemoryError):
        start(runner)


def test_the_default_leaves_lora_and_bytes_for_peers_as_they_are(runner, default, monkeypatch):
    with overridden(enable_lora=True):
        assert "a LoRA adapter" in start(runner).warnings[0]
    digest = start(runner).profile.sha256
    runner.server_args = ServerArgs(
        model_path=runner.server_args.model_path, disaggregation_mode="decode"
    )
    state = start(runner)
    assert (state.profile, "KVQ_PEERS_PROFILE is not set" in state.warnings[0]) == (None, True)
    monkeypatch.setenv("KVQ_PEERS_PROFILE", digest[:16])
    assert (start(runner).profile.sha256, worker.runtime.may_refit) == (digest, False)


def test_a_failed_refit_keeps_the_old_profile_unless_that_may_harm(runner, default, monkeypatch):
    state, runtime = start(runner), worker.runtime
    digest, default.side_effect = state.profile.sha256, InputError("it went wrong")
    monkeypatch.setattr(probing, "probe", lambda *_: probing.Finding(0.5, None, None))
    refitter = Refitter(runtime, lambda: SglangModel(runner))
    refitter.refit()
    assert (state.profile.sha256, state.refits) == (digest, 0)
    assert "The old profile stays in force" in state.conditions["refit"]
    monkeypatch.setattr(probing, "probe", lambda *_: probing.Finding(5, None, "harm"))
    refitter.refit()
    assert (state.profile.recipe.name, runtime.harm) == ("neutral", None)
    assert "neutral tables, because it went wrong" in state.conditions["refit"]


def test_a_changed_method_turns_off_its_own_feature_alone(runner, monkeypatch):
    def start_without(feature):
        monkeypatch.setattr(patches, "_changed", {feature[0]: "it has changed"})
        return start(runner)

    state = start_without(patches.WEIGHT_UPDATES)
    assert "does not probe weight updates, because it has changed" in state.warnings[0]
    assert (state.layers[0].reason, bool(state.layers[0].transforms)) == (None, True)
    with pytest.raises(ValueError, match="cannot apply a profile: it has changed"):
        start_without(patches.PROFILE)
    monkeypatch.setenv("KVQ_PROFILE", "none")
    assert {layer.reason for layer in start_without(patches.WRITE).layers} == {"it has changed"}


@pytest.mark.parametrize(
    ("mode", "backend", "takes_room"),
    [("auto", "fa3", True), ("stock", "fa3", False), ("auto", "torch_native", False)],
)
def test_the_cache_shrinks_by_the_windows_and_the_workspace(
    runner, monkeypatch, mode, backend, takes_room
):
    monkeypatch.setenv("KVQ_ATTENTION", mode)
    monkeypatch.setattr(window, "_reserved", None)
    with overridden(attention_backend=backend):
        left = window.leave_room(lambda *_: 2**30, runner.kv_cache_configurator, 0)
    # Three layers have two heads of 64, for K and V in 16 bits.
    workspace, row = 65536 * 512, 3 * 32 * 512
    rows = int((2**30 - workspace) * 0.019 / row)
    assert 2**30 - left == takes_room * (workspace + rows * row)


@pytest.mark.parametrize("reads", ["its own cache", "the same pool", "a frozen cache"])
def test_a_draft_that_reads_the_served_cache_is_refused(runner, reads):
    start(runner)
    runner.is_draft_worker = True
    if reads != "the same pool":
        runner.token_to_kv_pool = copy.copy(runner.token_to_kv_pool)
    if reads == "a frozen cache":
        runner.model = torch.nn.Module.__new__(Gemma4AssistantForCausalLM)
    if reads == "its own cache":
        assert start(runner).layers[0].transforms
    else:
        with pytest.raises(ValueError, match="the draft model reads the same cache"):
            start(runner)


@pytest.mark.parametrize(
    "setting", [{"disaggregation_mode": "decode"}, {"hicache_storage_backend": "file"}]
)
def test_peers_need_the_same_profile(runner, monkeypatch, setting):
    runner.server_args = ServerArgs(model_path=runner.server_args.model_path, **setting)
    with pytest.raises(ValueError, match=r"set KVQ_PEERS_PROFILE=\w{16} on each") as refusal:
        start(runner)
    monkeypatch.setenv("KVQ_PEERS_PROFILE", str(refusal.value).split("=")[1][:16])
    assert start(runner).warnings == []
    monkeypatch.setenv("KVQ_PROFILE", "none")
    with pytest.raises(ValueError, match="this engine uses none"):
        start(runner)
    with pytest.raises(ValueError, match="cannot read under KVQ_DISABLE"):
        peers.refuse_peers(lambda _: None, runner)
