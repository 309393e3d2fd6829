"""Who attends in real vLLM layers, and the decode step that follows, on the CPU references."""

from types import SimpleNamespace

import pytest
import torch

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

# isort: split
import vllm
from vllm.compilation.caching import aot_compile_hash_factors
from vllm.config import set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.v1.attention.backend import AttentionCGSupport, CommonAttentionMetadata
from vllm.v1.attention.backends import flash_attn

from kvq_plugin.engines.vllm import ATTENDED_VERSIONS
from kvq_plugin.version import is_among
from support.attention import assert_close, exact_attention
from support.models import make_shaped_profile

IS_ATTENDED = is_among(vllm.__version__, ATTENDED_VERSIONS)
attended = pytest.mark.skipif(not IS_ATTENDED, reason="kvq does not attend in this vLLM")
ROW_BYTES = 32 * KV_HEADS * 2 * HEAD_SIZE * 2


@pytest.fixture(autouse=True)
def _hopper(monkeypatch):
    monkeypatch.delenv("KVQ_ATTENTION")
    monkeypatch.setattr(flash_attn, "get_flash_attn_version", lambda **_: 3)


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


def sized(config, available):
    worker = started(config)
    worker.available_bytes = available
    left = worker.determine_available_memory()
    worker.initialize_from_config(SimpleNamespace(kv_cache_tensors=[SimpleNamespace(size=left)]))
    return worker, left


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
    spec = layer.get_kv_cache_config(config).spec
    with set_current_vllm_config(config):
        builder = layer.get_attn_backend().get_builder_cls()(
            spec, [layer.layer_name], config, torch.device("cpu")
        )
    assert builder.get_cudagraph_support(config, spec) == AttentionCGSupport.UNIFORM_BATCH
    query, key, value = (
        torch.randn(20, HEADS + 2 * KV_HEADS, HEAD_SIZE)
        .half()
        .split([HEADS, KV_HEADS, KV_HEADS], 1)
    )

    def step(start, end):
        worker.model_runner.prepare_attn(SimpleNamespace(req_ids=["a"]))
        starts, slots = torch.tensor([0, end - start]).int(), torch.arange(start, end)
        common = CommonAttentionMetadata(
            query_start_loc=starts, query_start_loc_cpu=starts, seq_lens=torch.tensor([end]).int(),
            num_reqs=1, num_actual_tokens=end - start, max_query_len=end - start, max_seq_len=end,
            block_table_tensor=torch.tensor([[0, 1]]).int(), slot_mapping=slots,
        )  # fmt: skip
        names = layer.layer_name
        with set_forward_context(
            {names: builder.build(0, common)}, config, slot_mapping={names: slots}
        ):
            found = layer(*(x[start:end].flatten(1) for x in (query, key, value)))
        return found.view(-1, HEADS, HEAD_SIZE), exact_attention(
            query[start:end], key[:end], value[:end]
        )

    for span in ((0, 8), (8, 16), (16, 17), (17, 19)):
        assert_close(*step(*span))
    worker.model_runner.req_states.remove_request("a")
    found, exact = step(19, 20)
    assert 0.01 < (found - exact).norm() / exact.norm() < 0.2
    assert snapshot(worker).status.recent_window.share == 1
