"""Who attends in real vLLM layers, and the decode step that follows, on the CPU references."""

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
from support.vllm_steps import allocate, builder_of, sized, step_between, stepper

# isort: split
import vllm
from vllm.compilation.caching import aot_compile_hash_factors
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.attention import chunked_local_attention
from vllm.utils import torch_utils
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from support.attention import assert_close
from support.models import make_shaped_profile

pytestmark = pytest.mark.usefixtures("hopper")

ROW_BYTES = 32 * KV_HEADS * 2 * HEAD_SIZE * 2


def reasons(config):
    return [layer.attention_reason for layer in snapshot(started(config)).status.layers]


def test_each_layer_that_keeps_the_stock_kernel_has_a_reason(kvq_log):
    config = make_config()
    ours = add_layer(config, index=0)
    add_layer(config, "TRITON_ATTN", 1)
    biased = add_layer(config, index=2)
    biased.impl.alibi_slopes = torch.ones(HEADS)
    add_layer(config, index=3, kv_sharing_target_layer_name=ours.layer_name)
    before, cast = aot_compile_hash_factors(config), biased.query_quant
    assert reasons(config) == [None, None, "it attends with ALiBi", None]
    assert (
        kvq_log[-1] == "kvq attends in 3 of 4 layers; 1 keep vLLM's kernel: it attends with ALiBi."
    )
    assert (ours.query_quant, biased.query_quant) == (None, cast)
    assert aot_compile_hash_factors(config) != before


@pytest.mark.parametrize("backend", ["FLASH_ATTN", "FLASHINFER", "TRITON_ATTN"])
def test_the_kernels_are_the_cards_whichever_the_backend_and_the_version(monkeypatch, backend):
    reads_fp8 = 3 if vllm.__version__.startswith("0.35") else 4
    monkeypatch.setattr(vllm, "__version__", "0.99.1")
    layer = add_layer(config := make_config(), backend)
    assert reasons(config) == [None]
    assert [kernel.args[0] for kernel in layer.impl.kvq.kernels[:2]] == [3, reads_fp8]
    assert layer.impl.kvq.kernels.is_paged_faster == (reads_fp8 == 4)


def test_a_language_model_with_a_copy_of_the_configuration_gets_a_key_of_its_own(model):
    config = make_config(model=model)
    language_model = torch.nn.ModuleList([add_layer(config)])
    language_model.vllm_config = config.with_hf_config(config.model_config.hf_config)
    before = aot_compile_hash_factors(language_model.vllm_config)
    started(config, torch.nn.ModuleList([language_model]))
    assert aot_compile_hash_factors(language_model.vllm_config) != before


@pytest.mark.parametrize("backend", ["FLASH_ATTN", "FLASHINFER"])
def test_a_model_may_write_only_a_16_bit_cache_itself(backend):
    for dtype in ("fp8", "bfloat16"):
        layer = add_layer(config := make_config(dtype), backend)
        with set_current_vllm_config(config):
            assert layer.attn_backend.supports_kv_cache_update_bypass == (dtype == "bfloat16")


def test_the_status_tells_of_a_layer_whose_steps_all_go_to_vllms_kernel(monkeypatch):
    layer = add_layer(config := make_config())
    worker, _ = sized(config, 2**24)
    monkeypatch.setattr(layer.impl.stock_class, "forward", lambda *_: None)
    query = torch.ones(1, HEADS, HEAD_SIZE).to(torch.float8_e4m3fn)
    layer.impl.forward(layer, query, None, None, layer.kv_cache, object(), query)
    status = snapshot(worker).status
    assert status.layers[0].attention_reason == "the model rounds Q itself"
    assert status.warnings == ["kvq leaves some steps to vLLM's kernel: the model rounds Q itself."]


def test_kvq_mode_refuses_and_stock_mode_changes_nothing(monkeypatch):
    add_layer(config := make_config(), "TRITON_ATTN", alibi_slopes=[1.0] * HEADS)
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


@pytest.mark.parametrize("available", [2**19, 2**24, 2**40])
def test_the_window_takes_at_most_2_percent_and_the_cache_makes_room(available, kvq_log):
    add_layer(config := make_config())
    worker, left = sized(config, available)
    status = snapshot(worker).status
    window, most = status.recent_window, config.scheduler_config.max_num_seqs
    assert window.bytes == window.requests * ROW_BYTES <= min(0.02 * left, available - left)
    assert window.requests == {2**19: 0, 2**24: 19, 2**40: most}[available]
    assert ("No request gets a recent window" in "".join(status.warnings)) == (available == 2**19)


@pytest.mark.parametrize("is_shaped", [False, True])
def test_decoded_tokens_are_unrounded_and_a_new_request_inherits_none(
    model, use_profile, is_shaped
):
    if is_shaped:
        use_profile(make_shaped_profile(shaped=(0,)))
    config = make_config(model=model)
    layer = add_layer(config)
    worker, _ = sized(config, 2**24)
    has_feedback = layer.impl.kvq.attention.has_feedback
    assert has_feedback.tolist() == [1, 1] if is_shaped else has_feedback is None
    step = stepper(config, worker, layer)
    for span in ((0, 8), (8, 16), (16, 17), (17, 19)):
        assert_close(*step(*span))
    worker.model_runner.req_states.remove_request("a")
    found, exact = step(19, 20)
    assert 0.01 < (found - exact).norm() / exact.norm() < 0.2
    assert snapshot(worker).status.recent_window.share == 1


def test_local_chunks_are_masked_by_position_and_keep_their_window(monkeypatch):
    monkeypatch.setattr(torch_utils, "PIN_MEMORY", False)
    flash_attn = AttentionBackendEnum.FLASH_ATTN.get_class()
    monkeypatch.setattr(chunked_local_attention, "get_attn_backend", lambda *_, **__: flash_attn)
    with set_current_vllm_config(config := make_config()):
        layer = chunked_local_attention.ChunkedLocalAttention(
            HEADS, HEAD_SIZE, HEAD_SIZE**-0.5, 16, KV_HEADS, cache_config=config.cache_config,
            prefix="model.layers.0.attn",
        )  # fmt: skip
    worker, _ = sized(config, 2**24)
    allocate(config, layer, "LBNHC")
    step = stepper(config, worker, layer, local_chunk=16)
    for span in ((0, 14), (14, 18), (18, 19)):
        assert_close(*step(*span))


@pytest.mark.parametrize("uses_images", [True, False])
def test_an_images_tokens_see_each_other_in_the_layers_that_say_so(monkeypatch, uses_images):
    if not uses_images and vllm.__version__.startswith("0.35"):
        pytest.skip("a layer cannot opt out before vLLM 0.36")
    monkeypatch.setattr(torch_utils, "PIN_MEMORY", False)
    config = make_config()
    vars(config.model_config)["is_mm_prefix_lm"] = True
    layer = add_layer(config, "TRITON_ATTN", **{} if uses_images else {"use_mm_prefix": False})
    worker, _ = sized(config, 2**24)
    step = stepper(config, worker, layer, images=[range(2, 7)] * uses_images)
    assert_close(*step(0, 8, mm_req_doc_ranges={0: [(2, 6)]}))
    assert_close(*step(8, 9, mm_req_doc_ranges={0: [(2, 6)]}), tolerance=0.01)


def test_local_chunks_give_flash_attention_4_a_plain_integer(monkeypatch):
    monkeypatch.setattr(torch_utils, "PIN_MEMORY", False)
    flash_attn = add_layer(config := make_config()).get_attn_backend()
    chunked = chunked_local_attention.create_chunked_local_attention_backend(flash_attn, 16)
    metadata = builder_of(config, add_layer(config, chunked, 1)).build(0, step_between(0, 20))
    assert (type(metadata.max_query_len), metadata.max_query_len) == (int, 16)
