"""What kvq does when a release of vLLM changes the methods that it wraps."""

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
from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.v1.attention.backends.flash_attn import FlashAttentionImpl
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.worker.gpu.states import RequestState

from kvq_plugin.engines.vllm import BACKENDS, MODEL_BACKENDS, patches
from support.models import make_kvq4_profile, make_shaped_profile

pytestmark = pytest.mark.usefixtures("hopper")


@pytest.mark.parametrize("name", BACKENDS | MODEL_BACKENDS)
def test_each_backend_is_as_expected(name):
    make_config()
    ours = AttentionBackendEnum[name].get_class().get_impl_cls()
    assert patches.problem_in(ours.writing_class(), patches.WRITE) is None
    assert patches.problem_in(ours.stock_class, patches.FORWARD) is None
    stock = resolve_obj_by_qualname(AttentionBackendEnum[name].value)
    assert not stock.forward_includes_kv_cache_update


def test_a_new_optional_parameter_is_accepted_and_its_use_goes_to_vllm(monkeypatch):
    seen = []

    def write(self, layer, key, value, kv_cache, slot_mapping, bias=None):
        seen.append(bias)

    def forward(self, layer, query, key, value, kv_cache, attn_metadata, output, *, bias=None):
        seen.append(bias)

    monkeypatch.setattr(FlashAttentionImpl, "do_kv_cache_update", write)
    monkeypatch.setattr(FlashAttentionImpl, "forward", forward)
    layer = add_layer(config := make_config())
    worker = started(config)
    assert snapshot(worker).status.mode == "attention"

    query, key = (torch.ones(1, heads, HEAD_SIZE).bfloat16() for heads in (HEADS, KV_HEADS))
    written = (layer, key, key, layer.kv_cache, torch.tensor([0]))
    layer.impl.do_kv_cache_update(*written, bias=None)
    assert (seen, bool(layer.kv_cache.any())) == ([], True)
    layer.impl.do_kv_cache_update(*written, bias=1)
    layer.impl.kvq_cast_query = None
    step = type("Step", (), {"kvq_batch": object()})
    layer.impl.forward(layer, query, key, key, layer.kv_cache, step, query, bias=2)
    assert seen == [1, 2]
    assert ["with bias" in one for one in snapshot(worker).status.warnings] == [True, True]


def test_a_changed_write_is_left_to_vllm_and_stops_kvq4(monkeypatch, model, use_profile):
    monkeypatch.setattr(FlashAttentionImpl, "do_kv_cache_update", lambda self, layer, kv: None)
    cause = "vLLM's FlashAttentionImpl.do_kv_cache_update has changed: it takes (self, layer, kv)"
    assert type(add_layer(config := make_config()).impl) is FlashAttentionImpl
    assert snapshot(started(config)).status.layers[0].reason == cause
    with pytest.raises(ValueError, match=r"cannot have a kvq4 cache: .*do_kv_cache_update has"):
        add_layer(make_config("kvq4"))


def test_a_new_required_parameter_of_forward_ends_attention_and_shaping(
    monkeypatch, model, use_profile
):
    def forward(self, layer, query, key, value, kv_cache, attn_metadata, output, bias):
        pass

    monkeypatch.setattr(FlashAttentionImpl, "forward", forward)
    add_layer(config := make_config())
    (layer,) = snapshot(started(config)).status.layers
    assert (layer.written_by_kvq, "forward has changed" in layer.attention_reason) == (True, True)
    use_profile(make_shaped_profile())
    add_layer(config := make_config(model=model))
    with pytest.raises(ValueError, match=r"cannot shape .*forward has changed"):
        started(config)


@pytest.mark.parametrize("method", ["set_kv_cache_layout", "initialize_from_config", "wake_up"])
def test_a_renamed_method_ends_attention_and_stops_kvq4(monkeypatch, model, use_profile, method):
    monkeypatch.setattr(Worker, method, property(lambda self: self.renamed))
    add_layer(config := make_config())
    cause = f"vLLM's worker.{method} is missing"
    assert snapshot(started(config)).status.layers[0].attention_reason.startswith(cause)
    use_profile(make_kvq4_profile())
    add_layer(config := make_config("kvq4", model))
    with pytest.raises(ValueError, match=f"cannot have a kvq4 cache: {cause}"):
        started(config)


def test_a_changed_method_of_the_runner_ends_attention(monkeypatch):
    monkeypatch.setattr(RequestState, "remove_request", lambda self, index: None)
    add_layer(config := make_config())
    assert (
        "remove_request has changed" in snapshot(started(config)).status.layers[0].attention_reason
    )


@pytest.mark.parametrize(
    ("method", "loss"),
    [
        ("reload_weights", "does not follow weight updates"),
        ("compile_or_warm_up_model", "counts the warm-up"),
    ],
)
def test_any_other_renamed_method_is_reported(monkeypatch, method, loss):
    monkeypatch.setattr(Worker, method, property(lambda self: self.renamed))
    add_layer(config := make_config())
    status = snapshot(started(config)).status
    (warning,) = status.warnings
    assert (loss in warning, f"{method} is missing" in warning) == (True, True)
    assert status.mode == "attention"


def test_without_its_start_kvq_says_so_and_takes_no_profile(
    monkeypatch, model, use_profile, kvq_log
):
    monkeypatch.setattr(Worker, "load_model", property(lambda self: self.renamed))
    Worker(make_config())
    assert kvq_log[-1].startswith("kvq only writes the cache, because vLLM's worker.load_model is")
    use_profile()
    with pytest.raises(ValueError, match="kvq cannot apply a profile"):
        Worker(make_config(model=model))
