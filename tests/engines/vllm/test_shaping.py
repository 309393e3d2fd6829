"""A precise profile on real vLLM layers. Their attention kernels run in test_shaping_on_gpu."""

import types

import pytest
import torch

from support.vllm_cpu import HEAD_SIZE, HEADS, KV_HEADS, add_layer, make_config, started

# isort: split
from vllm.distributed import parallel_state
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention

from kvq_plugin.runtime.merge import merge_reports
from kvq_plugin.runtime.profiles import live_profile
from kvq_plugin.shaping.op import shape_qk
from kvq_plugin.shaping.tables import ShapingTables
from support.models import make_shaped_profile
from support.tensors import E4M3

PROFILE = make_shaped_profile()
METADATA = types.SimpleNamespace(q_data_type_prefill=E4M3, q_data_type_decode=torch.bfloat16)


@pytest.fixture(autouse=True)
def _use_profile(use_profile):
    use_profile(PROFILE)


@pytest.fixture
def config(model):
    return make_config(model=model)


def attend(config, layer, monkeypatch, query, key):
    """Runs the layer, and returns the Q that vLLM's attention kernel would get."""
    seen = []
    monkeypatch.setattr(layer.impl.stock_class, "forward", lambda *a, **_: seen.append(a[2]))
    slots = {layer.layer_name: torch.arange(len(key))}
    with set_forward_context({layer.layer_name: METADATA}, config, slot_mapping=slots):
        layer(query.flatten(1), key.flatten(1), key.flatten(1))
    return seen[0]


def assert_shapes_with(shaping, config, layer, monkeypatch):
    query, key = (torch.randn(3, n * shaping.heads, HEAD_SIZE).bfloat16() for n in (2, 1))
    seen = attend(config, layer, monkeypatch, query, key)
    expected = shape_qk(query, key, shaping.key_scale, ShapingTables.of(shaping, "cpu"))
    cached = layer.kv_cache[0, :, :3, :HEAD_SIZE].view(E4M3).transpose(0, 1).float()
    assert torch.equal(seen.float() * layer._q_scale, expected[0].float())
    assert torch.equal(cached * layer._k_scale, expected[1].float())


@pytest.mark.parametrize("backend", ["FLASH_ATTN", "TRITON_ATTN", "FLASHINFER"])
def test_attention_gets_shaped_q_and_k_even_after_a_reload(config, monkeypatch, kvq_log, backend):
    layer, plain = add_layer(config, backend, index=1), add_layer(config, backend, index=2)
    layer.impl.supports_quant_query_input = backend != "FLASHINFER"  # as on a Hopper
    layer.query_quant = torch.nn.Module()  # which fails if vLLM still rounds the raw Q
    worker = started(config)
    tables = layer.impl.kvq.tables
    worker.reload_weights()
    assert layer.impl.kvq.tables is tables
    assert_shapes_with(PROFILE.shaping[1], config, layer, monkeypatch)
    assert float(plain._q_scale) == 4

    snapshot = merge_reports([worker.kvq_report()])
    assert [len(one.steps) for one in snapshot.status.layers] == [4, 0]
    assert snapshot.scales.layers[0].tokens == 3
    assert "and shapes Q and K in 1" in kvq_log[0]
    with pytest.raises(ValueError, match="sees only shaped keys"):
        live_profile(snapshot)


@pytest.mark.parametrize(("ranks", "rank", "head"), [(2, 0, 0), (2, 1, 1), (4, 1, 0), (4, 2, 1)])
def test_a_tensor_parallel_rank_gets_its_heads(config, monkeypatch, ranks, rank, head):
    config.parallel_config.tensor_parallel_size = ranks
    monkeypatch.setattr(parallel_state, "get_tensor_model_parallel_rank", lambda: rank)
    layer = add_layer(config, "FLASHINFER", kv_heads=1)
    started(config)
    assert_shapes_with(PROFILE.shaping[0].of_heads(head, 1), config, layer, monkeypatch)


def test_compiled_graphs_are_kept_apart_from_stocks(config):
    add_layer(config)
    before = str(config.compile_factors())
    started(config)
    assert str(config.compile_factors()) != before


def test_a_draft_model_keeps_its_own_plain_cache(config):
    served, draft = add_layer(config), add_layer(config, name="draft.layers.0.self_attn.attn")
    started(config, [served])
    assert served.impl.kvq.tables
    assert (draft.impl.kvq.tables, float(draft._k_scale)) == (None, 1)


def test_a_layer_that_warm_up_never_brought_to_kvq_stops_the_worker(config, monkeypatch):
    layer, _ = add_layer(config), add_layer(config, index=1)
    worker = started(config)
    rows = [torch.ones(1, heads, HEAD_SIZE).bfloat16() for heads in (HEADS, KV_HEADS)]
    attend(config, layer, monkeypatch, *rows)
    with pytest.raises(ValueError, match=r"cannot shape model.layers.1.* without calling kvq"):
        worker.compile_or_warm_up_model()


def test_attention_without_slots_is_an_error_and_not_zeros(config):
    layer = add_layer(config, "FLASHINFER")
    started(config)
    rows = [torch.ones(1, heads * HEAD_SIZE).bfloat16() for heads in (HEADS, KV_HEADS, KV_HEADS)]
    with (
        set_forward_context({layer.layer_name: METADATA}, config),
        pytest.raises(RuntimeError, match="without a slot mapping"),
    ):
        layer(*rows)


class OwnAttention(Attention):
    def forward(self, *arguments):
        return super().forward(*arguments)


def share(config, layer, **options):
    add_layer(config, kv_sharing_target_layer_name=layer.layer_name, **options)


REFUSALS = {
    "fitted for up to 1,024 tokens, not 1,025": lambda config, _: setattr(
        config.model_config, "max_model_len", 1025
    ),
    r"another RoPE \(rope_theta=10000\) than this \(rope_theta=500000\)": lambda config, _: (
        config.model_config.hf_config.rope_parameters.update(rope_theta=5e5)
    ),
    "several layers attend to its cache": lambda config, layer: share(config, layer, index=2),
    "sinks or capped logits": lambda _, layer: setattr(layer, "has_sink", True),
    "with sinks or capped logits": lambda _, layer: setattr(layer.impl, "logits_soft_cap", 30),
    "context parallelism": lambda config, _: setattr(
        config.parallel_config, "decode_context_parallel_size", 2
    ),
    "the fuse_rope_kvcache pass": lambda config, _: setattr(
        config.compilation_config.pass_config, "fuse_rope_kvcache", True
    ),
    "the model writes this cache": lambda _, layer: setattr(layer, "kv_cache_update_bypass", True),
    "OwnAttention attends in a way": lambda _, layer: setattr(layer, "__class__", OwnAttention),
    "fitted for 2 heads of 64, not 2 of 32": lambda _, layer: setattr(layer, "head_size", 32),
}


@pytest.mark.parametrize("cause", REFUSALS)
def test_start_up_refuses(config, cause):
    REFUSALS[cause](config, add_layer(config))
    with pytest.raises(ValueError, match=f"p.safetensors: .*{cause}"):
        started(config)


def test_an_e5m2_cache_is_refused(model):
    config = make_config("fp8_e5m2", model)
    add_layer(config, "FLASHINFER")
    with pytest.raises(ValueError, match="use --kv-cache-dtype fp8_e4m3"):
        started(config)
