"""Who attends in real vLLM layers, and the decode step that follows, on the CPU references."""

import pytest

from support.vllm_cpu import (
    HEAD_SIZE,
    HEADS,
    KV_HEADS,
    Worker,
    add_layer,
    make_config,
    snapshot,
    started,
)
from support.vllm_steps import IS_ATTENDED, attended, sized, stepper

# isort: split
import vllm
from vllm.compilation.caching import aot_compile_hash_factors

from support.attention import assert_close
from support.models import make_shaped_profile

pytestmark = pytest.mark.usefixtures("hopper")

ROW_BYTES = 32 * KV_HEADS * 2 * HEAD_SIZE * 2


def reasons(config):
    return [layer.attention_reason for layer in snapshot(started(config)).status.layers]


@attended
def test_each_layer_that_keeps_the_stock_kernel_has_a_reason(kvq_log):
    config = make_config()
    ours = add_layer(config, index=0)
    triton = add_layer(config, "TRITON_ATTN", 1)
    add_layer(config, index=2, alibi_slopes=[1.0] * HEADS)
    add_layer(config, index=3, kv_sharing_target_layer_name=ours.layer_name)
    before, cast = aot_compile_hash_factors(config), triton.query_quant
    assert reasons(config) == [
        None,
        "kvq attends only beside FlashAttention-3, which FLASH_ATTN runs on Hopper",
        "it attends with ALiBi",
        "it reads another layer's cache",
    ]
    assert kvq_log[-1].startswith("kvq attends in 1 of 4 layers; 1 keep vLLM's kernel: kvq attends")
    assert (ours.query_quant, triton.query_quant) == (None, cast)
    assert aot_compile_hash_factors(config) != before


@pytest.mark.skipif(IS_ATTENDED, reason="kvq attends in this vLLM")
def test_an_older_vllm_keeps_its_kernel():
    add_layer(config := make_config())
    assert reasons(config) == [f"kvq attends in vLLM 0.35, not {vllm.__version__}"]


def test_kvq_mode_refuses_and_stock_mode_changes_nothing(monkeypatch):
    add_layer(config := make_config(), "TRITON_ATTN")
    monkeypatch.setenv("KVQ_ATTENTION", " KVQ ")
    with pytest.raises(ValueError, match=r"^KVQ_ATTENTION=kvq, but kvq cannot attend in model"):
        started(config)
    monkeypatch.setenv("KVQ_ATTENTION", "stock")
    add_layer(config := make_config())
    before = aot_compile_hash_factors(config)
    assert reasons(config) == ["KVQ_ATTENTION is stock"]
    assert aot_compile_hash_factors(config) == before


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("KVQ_ATTENTION", "fast"),
        *(("KVQ_RECENT_TOKENS", one) for one in ("-1", "1025", "3.5", "x")),
    ],
)
def test_a_bad_setting_stops_the_worker_before_it_loads(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=f"{name} must be"):
        Worker(make_config())


@attended
@pytest.mark.parametrize("available", [2**19, 2**24, 2**40])
def test_the_window_takes_at_most_2_percent_and_the_cache_makes_room(available, kvq_log):
    add_layer(config := make_config())
    worker, left = sized(config, available)
    status = snapshot(worker).status
    window, most = status.recent_window, config.scheduler_config.max_num_seqs
    assert window.bytes == window.requests * ROW_BYTES <= min(0.02 * left, available - left)
    assert window.requests == {2**19: 0, 2**24: 19, 2**40: most}[available]
    assert ("No request gets a recent window" in "".join(status.warnings)) == (available == 2**19)


@attended
@pytest.mark.parametrize("is_shaped", [False, True])
def test_decoded_tokens_are_unrounded_and_a_new_request_inherits_none(
    model, use_profile, is_shaped
):
    if is_shaped:
        use_profile(make_shaped_profile(shaped=(0,)))
    config = make_config(model=model)
    layer = add_layer(config)
    worker, _ = sized(config, 2**24)
    step = stepper(config, worker, layer)
    for span in ((0, 8), (8, 16), (16, 17), (17, 19)):
        assert_close(*step(*span))
    worker.model_runner.req_states.remove_request("a")
    found, exact = step(19, 20)
    assert 0.01 < (found - exact).norm() / exact.norm() < 0.2
    assert snapshot(worker).status.recent_window.share == 1
