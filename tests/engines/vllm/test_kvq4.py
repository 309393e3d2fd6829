"""A kvq4 cache in real vLLM layers, in pages that vLLM allocates, on the CPU references."""

import pytest

from support.vllm_cpu import (
    BLOCK_SIZE,
    HEAD_SIZE,
    KV_HEADS,
    Worker,
    add_layer,
    make_config,
    snapshot,
    started,
)
from support.vllm_steps import allocate, sized, spec_of, stepper

# isort: split
import vllm
from vllm.config import KVTransferConfig
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.utils.argparse_utils import FlexibleArgumentParser

from support.attention import assert_close
from support.models import make_kvq4_profile, make_shaped_profile

pytestmark = pytest.mark.usefixtures("hopper")


@pytest.fixture(autouse=True)
def _kvq4_profile(use_profile):
    use_profile(make_kvq4_profile())


def test_vllms_own_command_line_takes_the_name(monkeypatch):
    monkeypatch.setattr(vllm.platforms.current_platform, "device_type", "cpu")
    parser = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser())
    assert parser.parse_args(["--kv-cache-dtype", "kvq4"]).kv_cache_dtype == "kvq4"


@pytest.mark.parametrize("layout", ["LBHNC", "LBNHC"])
def test_a_request_is_served_from_the_window_and_then_from_the_cache(model, layout, kvq_log):
    layer = add_layer(config := make_config("kvq4", model))
    worker, _ = sized(config, 2**24)
    allocate(config, layer, layout)
    step = stepper(config, worker, layer)
    for span in ((0, 8), (8, 16), (16, 17), (17, 19)):
        assert_close(*step(*span), 0.03)
    worker.model_runner.req_states.remove_request("a")
    found, exact = step(19, 20)
    assert 0.05 < (found - exact).norm() / exact.norm() < 0.25
    status = snapshot(worker).status
    assert (status.layers[0].cache_format, status.recent_window.bits) == ("kvq4", 8)
    assert "writes the 4-bit KV cache of 1 of 1 layers (FLASH_ATTN, kvq4)" in "".join(kvq_log)


def test_a_token_takes_four_and_a_quarter_bits_a_value_and_every_request_has_a_window(model):
    layer = add_layer(config := make_config("kvq4", model))
    spec = spec_of(config, layer)
    assert spec.page_size_bytes == spec.block_size * KV_HEADS * 2 * 64 * 4.25 / 8
    worker, left = sized(config, 2**24)
    window = snapshot(worker).status.recent_window
    assert window.requests == config.scheduler_config.max_num_seqs
    assert 0.02 * left < window.bytes <= 2**24 - left


def test_layers_of_one_model_may_have_different_formats(model, kvq_log):
    config, layers = make_config(model=model), []
    for index, cache_dtype in enumerate(("fp8", "kvq4")):
        config.cache_config.cache_dtype = cache_dtype
        layers.append(add_layer(config, index=index))
    worker, _ = sized(config, 2**24)
    errors = []
    for layer in layers:
        allocate(config, layer, "LBNHC")
        step = stepper(config, worker, layer)
        for span in ((0, 8), (8, 16), (16, 19)):
            assert_close(*step(*span), 0.03)
        worker.model_runner.req_states.remove_request("a")
        found, exact = step(19, 20)
        errors.append((found - exact).norm() / exact.norm())
    assert 0.01 < errors[0] < errors[1] / 2 < 0.125
    status = snapshot(worker).status
    assert [layer.cache_format for layer in status.layers] == ["float8_e4m3fn", "kvq4"]
    assert "writes the 4-bit and FP8 KV cache of 2 of 2 layers" in "".join(kvq_log)


def test_without_a_profile_the_worker_stops_before_it_loads(monkeypatch):
    monkeypatch.setenv("KVQ_PROFILE", "none")
    with pytest.raises(ValueError, match="set KVQ_PROFILE=auto, or make one with"):
        Worker(make_config("kvq4"))


def test_a_layer_that_cannot_have_four_bits_gets_fp8(model):
    config = make_config("kvq4", model)
    add_layer(config, "TRITON_ATTN", 0)
    biased = add_layer(config, "TRITON_ATTN", 1, alibi_slopes=[1.0] * 4)
    status = snapshot(started(config)).status
    assert [one.cache_format for one in status.layers] == ["kvq4", "float8_e4m3fn"]
    assert "FP8, because it attends with ALiBi" in status.layers[1].notes
    assert status.warnings == ["1 of 2 layers have FP8 instead: it attends with ALiBi."]
    assert spec_of(config, biased).page_size_bytes == BLOCK_SIZE * KV_HEADS * 2 * HEAD_SIZE


@pytest.mark.parametrize("backend", ["FLASHINFER", "TRITON_ATTN", "TRITON_FLASH_ATTN"])
def test_every_backend_serves_it(model, backend):
    layer = add_layer(config := make_config("kvq4", model), backend)
    worker, _ = sized(config, 2**24)
    allocate(config, layer, "LBNHC")
    step = stepper(config, worker, layer)
    assert_close(*step(0, 12))
    assert_close(*step(12, 13), tolerance=0.05)


def test_a_profile_for_fp8_stops_it(model, use_profile):
    use_profile(make_shaped_profile())
    add_layer(config := make_config("kvq4", model))
    with pytest.raises(ValueError, match="needs a profile that was fitted for it"):
        started(config)


PERMUTING = {"kv_connector": "NixlConnector", "enable_permute_local_kv": True}


@pytest.mark.parametrize(
    "connector",
    [
        PERMUTING,
        {
            "kv_connector": "MultiConnector",
            "kv_connector_extra_config": {"connectors": [PERMUTING]},
        },
    ],
)
def test_a_connector_that_permutes_pages_stops_it(model, connector):
    add_layer(config := make_config("kvq4", model))
    config.cache_config.user_specified_block_size = False
    config.kv_transfer_config = KVTransferConfig(kv_role="kv_both", **connector)
    with pytest.raises(ValueError, match="cannot have a kvq4 cache: enable_permute_local_kv"):
        started(config)
