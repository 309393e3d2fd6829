"""MLA in vLLM's real engine, layer and backends, on the CPU."""

import importlib
import os
from importlib.util import find_spec

import pytest
import torch

from support.architectures import SMALL_MLA, save_deepseek
from support.commands import succeed
from support.models import least_text
from support.processes import forked_after_importing

pytestmark = pytest.mark.skipif(
    not find_spec("vllm") or torch.cuda.is_available(), reason="needs vLLM, and no GPU"
)
in_an_engine = forked_after_importing("support.vllm_on_cpu")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_deepseek(tmp_path_factory.mktemp("model"), latent_gain=2**-10, **SMALL_MLA)


def start(*args, **options):
    return importlib.import_module("support.vllm_mla_on_cpu").start(*args, **options)


@pytest.mark.newest
@in_an_engine
def test_a_dummy_start_is_fitted_to_pushed_weights_and_joins_flashmla(model, tmp_path):
    from support.vllm_trainer import Trainer

    os.environ |= {"KVQ_PROFILE": "", "KVQ_PROFILE_DIR": str(tmp_path), "KVQ_ATTENTION": "joined"}
    engine = start(model, "FLASHMLA", load_format="dummy", max_num_batched_tokens=140)
    engine.collective_rpc("update_config", args=({"load_config": {"load_format": "auto"}},))
    trainer = Trainer(engine)
    assert trainer.status().layers[0].steps == ["smoothing"]
    trainer.push(model)
    assert trainer.error_over_stock(model) < 0.2
    status = trainer.status()
    assert (status.refits, status.warnings) == (1, [])
    for layer in status.layers:
        assert (layer.steps, layer.joined_from) == (["offset", "smoothing"], 1)
        assert 0.5 < layer.live_error.drift < 2


@in_an_engine
def test_an_a100_serves_a_profile_that_transformers_fitted(model, tmp_path):
    from support import vllm_on_cpu as cpu

    profile, text = tmp_path / "profile", least_text(tmp_path)
    succeed("calibrate", model, "--recipe=precise", "--text", text, "-o", profile)
    os.environ["KVQ_PROFILE"] = str(profile)
    engine = start(model, "TRITON_MLA", capability=80)
    assert cpu.error_over_stock(engine, model) < 0.2
    status = cpu.status_of(engine)
    assert (status.mode, status.warnings, status.recent_window.share) == ("attention", [], 1)
    assert status.probe_distance < 0.01


@pytest.mark.newest
@in_an_engine
def test_no_rejected_draft_of_mtp_is_left_in_the_window(tmp_path):
    from support import vllm_on_cpu as cpu
    from support.trained_mla import add_mtp_layer
    from support.vllm_audit import Audit

    model = add_mtp_layer(save_deepseek(tmp_path, latent_gain=1, **SMALL_MLA))
    speculation = {"method": "mtp", "num_speculative_tokens": 2}
    engine = start(model, "FLASHMLA", speculative_config=speculation)
    (worker,) = engine.collective_rpc(lambda worker: worker)
    audit = Audit(worker, worker.get_model().model.layers[1].self_attn.mla_attn.mla_attn)
    assert cpu.error_over_stock(engine, model) < 0.8
    assert audit.counts["stale"] == 0 < audit.counts["entries"]
    assert [layer.attended_by_kvq for layer in cpu.status_of(engine).layers] == [True, True, False]
