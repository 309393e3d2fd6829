"""KVQ_PROFILE and the worker's report, on real vLLM layers."""

from types import SimpleNamespace

import pytest
import torch

from support.vllm_cpu import (
    HEAD_SIZE,
    KV_HEADS,
    Worker,
    add_layer,
    make_config,
    snapshot,
    started,
    write,
)

# isort: split
from vllm.distributed import parallel_state

from kvq_plugin.engines.job import VARIABLE, Job
from kvq_plugin.fit.settings import Settings
from support.models import make_profile
from support.tensors import E4M3, assert_same_bytes, oracle_codes

PROFILE = make_profile()


def held(layer, side):
    """The device tensor, and each host mirror that this vLLM keeps."""
    mirrors = (getattr(layer, f"_{side}_scale_{kind}", None) for kind in ("float", "cpu"))
    values = {float(mirror) for mirror in mirrors if mirror is not None}
    return getattr(layer, f"_{side}_scale").flatten().tolist(), values


def rows(value, tokens=1, heads=KV_HEADS):
    return torch.full((tokens, heads, HEAD_SIZE), value, dtype=torch.bfloat16)


@pytest.mark.parametrize(
    ("backend", "k_scale"),
    [("FLASH_ATTN", [0.25, 0.265625]), ("TRITON_ATTN", [0.265625]), ("FLASHINFER", [0.265625])],
)
def test_scales_reach_every_place_and_collapse_where_they_must(
    model, use_profile, backend, k_scale
):
    use_profile()
    config = make_config(model=model)
    layer = add_layer(config, backend, index=1)  # as on a pipeline stage without the others
    worker = started(config)
    assert held(layer, "k") == (k_scale, {0.265625})
    assert held(layer, "q") == ([3.0], {3.0})

    key = torch.randn(1, KV_HEADS, HEAD_SIZE).bfloat16()
    write(config, layer, key, key, [0])
    expected = oracle_codes(key[0], torch.tensor(k_scale)[:, None], E4M3)
    assert_same_bytes(layer.kv_cache[0, :, 0, :HEAD_SIZE], expected)
    (status,) = snapshot(worker).status.layers
    assert ("collapsed to their maximum" in " ".join(status.notes)) == (len(k_scale) == 1)


@pytest.mark.parametrize("disturb", ["reload_weights", "wake_up"])
def test_scales_survive_in_the_tensors_that_graphs_hold(model, use_profile, disturb):
    use_profile()
    config = make_config(model=model)
    layer = add_layer(config)
    worker = started(config)
    before, tensor = [held(layer, side) for side in "qkv"], layer._k_scale
    worker.sleep()
    getattr(worker, disturb)()
    assert [held(layer, side) for side in "qkv"] == before
    assert layer._k_scale is tensor


def test_scales_are_not_touched_while_the_weights_sleep(model, use_profile):
    use_profile()
    config = make_config(model=model)
    layer = add_layer(config)
    worker = started(config)
    worker.sleep()
    worker.wake_up(tags=["kv_cache"])
    assert held(layer, "q")[0] == [1.0]
    assert snapshot(worker).scales.layers[0].q_scale == 2.0
    worker.wake_up(tags=["weights"])
    assert held(layer, "q")[0] == [2.0]


def test_without_a_profile_the_checkpoints_scales_stand_and_survive_waking(model, monkeypatch):
    config = make_config(model=model)
    layer, _ = add_layer(config), add_layer(config, index=1)
    monkeypatch.setattr(Worker, "load_model", lambda _: layer._k_scale.fill_(0.5))
    worker = started(config)
    assert [one.source for one in snapshot(worker).scales.layers] == ["checkpoint", "default"]
    worker.wake_up()
    assert held(layer, "k") == ([0.5], {0.5})


def test_shared_caches_take_their_writers_scales_and_drafts_keep_their_own(model, use_profile):
    use_profile()
    config = make_config(model=model)
    writer = add_layer(config)
    reader = add_layer(config, "TRITON_ATTN", 2, kv_sharing_target_layer_name=writer.layer_name)
    draft = add_layer(config, name="draft.layers.0.self_attn.attn")
    worker = started(config, [writer, reader])
    assert held(writer, "k") == held(reader, "k") == ([0.140625], {0.140625})
    assert (held(writer, "q")[0], held(reader, "q")[0]) == ([2.0], [4.0])
    assert held(draft, "k")[0] == [1.0]
    assert [layer.index for layer in snapshot(worker).status.layers] == [0, 2, None]


@pytest.mark.parametrize(("ranks", "heads_by_rank"), [(2, [0, 1]), (4, [0, 0, 1, 1])])
def test_tensor_parallel_ranks_get_their_heads_and_merge(
    model, use_profile, monkeypatch, ranks, heads_by_rank
):
    use_profile()
    workers = []
    for rank, head in enumerate(heads_by_rank):
        config = make_config(model=model)
        config.parallel_config.tensor_parallel_size = ranks
        monkeypatch.setattr(parallel_state, "get_tensor_model_parallel_rank", lambda r=rank: r)
        layer = add_layer(config, kv_heads=1)
        workers.append(started(config))
        assert held(layer, "k")[0] == [PROFILE.layers[0].k_scale[head]]
        write(config, layer, rows(1000.0 * head, heads=1), rows(0, heads=1), [0])
    (merged,) = snapshot(*workers).scales.layers
    assert merged.tokens == 1
    assert [(head.amax, head.clipped) for head in merged.k] == [(0, 0), (1000, HEAD_SIZE)]


def test_warm_up_counts_for_nothing_and_shows_a_bypassed_hook(model):
    config = make_config(model=model)
    layer, _ = add_layer(config), add_layer(config, index=1)
    worker = started(config)
    write(config, layer, rows(float("nan")), rows(9000), [0])
    worker.compile_or_warm_up_model()
    write(config, layer, rows(2, tokens=2), rows(3, tokens=2), [0, -1])
    state = snapshot(worker)
    counted, bypassed = state.scales.layers
    assert (counted.tokens, counted.k[0].non_finite, counted.v[0].amax) == (1, 0, 3)
    assert bypassed.tokens is None
    assert "without calling kvq" in state.status.layers[1].reason


@pytest.mark.parametrize(
    ("profile", "cause"),
    [
        (make_profile(layers=4), "layers 4 against 3"),
        (make_profile(heads=4), "kv heads 4 against 2"),
        (make_profile(model_type="mistral"), "type mistral against llama"),
    ],
)
def test_a_profile_for_another_model_stops_the_worker(model, use_profile, profile, cause):
    use_profile(profile)
    with pytest.raises(ValueError, match=f"p.safetensors: the profile is for .*{cause}"):
        Worker(make_config(model=model))


def test_a_missing_layer_stops_the_worker_before_any_scale_changes(model, use_profile):
    profile = make_profile()
    del profile.layers[1]
    use_profile(profile)
    config = make_config(model=model)
    layer, _ = add_layer(config), add_layer(config, index=1)
    with pytest.raises(ValueError, match="no scales for layer 1"):
        started(config)
    assert held(layer, "k")[0] == [1.0]


@pytest.mark.parametrize("cache_dtype", ["fp8", "kvq4"])
def test_dummy_weights_are_never_calibrated(monkeypatch, tmp_path, cache_dtype):
    config = make_config(cache_dtype)
    config.load_config.load_format = "dummy"
    monkeypatch.setenv(
        VARIABLE, Job(settings=Settings(), text=None, folder=tmp_path).model_dump_json()
    )
    with pytest.raises(ValueError, match="dummy weights cannot be fitted"):
        Worker(config)


def test_heavy_clipping_is_in_the_log_at_the_next_step_and_in_the_status_while_it_lasts(kvq_log):
    layer = add_layer(config := make_config())
    worker = Worker(config)
    worker.execute_model = lambda scheduler_output: None
    worker.load_model()
    worker.compile_or_warm_up_model()
    for _ in range(30):
        write(config, layer, rows(1, tokens=16), rows(1, tokens=16), range(16))
    assert snapshot(worker).status.warnings == []
    write(config, layer, rows(1), rows(9000), [0])
    worker.execute_model(SimpleNamespace(total_num_scheduled_tokens=1))
    assert kvq_log[-1].startswith(f"Over 10% of K or V is clipped in {layer.layer_name}, so")
    assert snapshot(worker).status.warnings == kvq_log[-1:]
    write(config, layer, rows(1), rows(1), [0])
    assert snapshot(worker).status.warnings == []


def test_a_profile_without_an_fp8_cache_changes_nothing_and_says_so(model, use_profile, kvq_log):
    use_profile()
    config = make_config("bfloat16", model)
    layer = add_layer(config)
    started(config)
    assert held(layer, "k")[0] == [1.0]
    assert kvq_log == ["KVQ_PROFILE is not used, because the KV cache is not FP8."]


def test_a_profile_that_no_layer_takes_stops_the_worker(model, use_profile):
    use_profile()
    config = make_config(model=model)
    add_layer(config)
    with pytest.raises(ValueError, match="no layer takes this profile"):
        started(config, torch.nn.Identity())


@pytest.mark.parametrize(("suffix", "warnings"), [("", 0), ("-ft", 1)])
def test_a_profile_of_another_name_warns_in_the_log_and_the_status(
    model, use_profile, kvq_log, suffix, warnings
):
    use_profile(make_profile(name=f"{model}{suffix}"))
    config = make_config(model=model)
    add_layer(config, "TRITON_ATTN")
    found = snapshot(started(config)).status.warnings
    assert found == [line for line in kvq_log if "has the same shapes" in line]
    assert len(found) == warnings
