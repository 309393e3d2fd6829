"""`kvq calibrate --engine sglang` and `--profile auto`, in SGLang's real server on the CPU."""

import json
import os
import shutil
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import psutil
import pytest
import torch

import kvq_plugin as kvq
from kvq_plugin.cli.demo import MODEL
from kvq_plugin.evaluate.fp8_attention import Fp8Attention, Reading
from kvq_plugin.evaluate.verify import score
from kvq_plugin.ops.attention.window import DEFAULT_TOKENS
from kvq_plugin.sources import text
from kvq_plugin.sources.huggingface.model import load_model
from support import sglang_audit
from support.commands import KVQ, refusal, succeed, verified_kl
from support.models import editing, least_text, save_model_with_key_offsets
from support.other_weights import fine_tuned_copy, reordered_copy
from support.sglang_cpu import FLAGS, NEEDS_SGLANG, get, serving
from support.sglang_scoring import decode_after_a_cached_prefix, errors_of

pytestmark = NEEDS_SGLANG

ENGINE = ["--engine=sglang", "--", "--attention-backend=torch_native", *FLAGS]
SHORT = ["--tokens=2048", "--attention=stock"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model_with_key_offsets(tmp_path_factory.mktemp("model"))


def fit_both_ways(model, folder, *engine_flags, options=()):
    """The paths of transformers' profile and of the engine's."""
    paths = folder / "transformers", folder / "engine"
    succeed("calibrate", model, "--recipe=precise", *options, "-o", paths[0])
    succeed(
        "calibrate", model, "--recipe=precise", *options, "-o", paths[1], *ENGINE, *engine_flags
    )
    return paths


def test_smollm2s_first_layers_are_fitted_as_well_as_by_transformers(tmp_path):
    # All 30 would take a CPU three minutes.
    short, model = load_model(MODEL), tmp_path / "model"
    del short.network.model.layers[8:]
    short.network.config.num_hidden_layers = 8
    short.network.save_pretrained(model)
    short.tokenizer.save_pretrained(model)

    options = ["--attention=kvq", "--text", least_text(tmp_path)]
    paths = fit_both_ways(model, tmp_path, options=options)
    # One run scores both fits, so it can take the text that keeps the noise well under 30%.
    profiles = dict(zip(("theirs", "ours"), map(kvq.load_profile, paths), strict=True))
    reading, loaded = Reading(False, DEFAULT_TOKENS), load_model(str(model))
    taps = {name: Fp8Attention(one, reading) for name, one in (profiles | {"flag": None}).items()}
    sequences = islice(text.sequences(text.VERIFICATION_TEXT, loaded.tokenizer, 512), 4)
    with torch.inference_mode():
        kl = torch.cat([score(loaded, one, taps, None)[0] for one in sequences], dim=1)
    _, theirs, ours, flag_alone = kl.mean(1).tolist()
    print(f"KL with transformers' fit {theirs}, and with SGLang's {ours}")
    assert ours < min(1.3 * theirs, flag_alone / 2)


def test_a_fit_on_two_ranks_is_as_good_as_on_one_and_serves_on_one(model, tmp_path, monkeypatch):
    monkeypatch.setenv("SGLANG_CPU_OMP_THREADS_BIND", "0|1")
    paths = fit_both_ways(model, tmp_path, "--tp=2")
    monkeypatch.delenv("SGLANG_CPU_OMP_THREADS_BIND")
    one, two = (verified_kl(model, path, *SHORT) for path in paths)
    assert two["profile"] < min(1.3 * one["profile"], two["stock"] / 10)
    assert kvq.load_profile(paths[1]).recipe.engine == "SGLang"

    with serving(model, tmp_path / "log", "--profile", paths[1]) as server:
        errors = errors_of(model, decode_after_a_cached_prefix(server, key="secret"))
        status = get(server, "status")
    assert errors[0] < errors[1] / 3, errors
    assert (status["workers"], status["warnings"]) == (1, [])
    assert status["probe_distance"] < 0.01


def test_an_override_of_rope_is_fitted_on_two_pipeline_stages(model, tmp_path, monkeypatch):
    yarn = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 1024}
    stretched = shutil.copytree(model, tmp_path / "stretched")
    with editing(stretched) as (_, config):
        config["rope_parameters"] |= yarn
        override = {"rope_parameters": config["rope_parameters"], "max_position_embeddings": 2048}
        config |= override
    monkeypatch.setenv("SGLANG_CPU_OMP_THREADS_BIND", "0|1")
    flags = ["--pp-size=2", f"--json-model-override-args={json.dumps(override)}"]
    succeed("calibrate", model, "--recipe=precise", "-o", tmp_path / "p", *ENGINE, *flags)
    profile = kvq.load_profile(tmp_path / "p")
    assert (list(profile.shaping), profile.recipe.max_model_len) == ([0, 1, 2], 2048)
    kl = verified_kl(stretched, tmp_path / "p", *SHORT)
    assert kl["profile"] < kl["stock"] / 10


def test_a_fit_that_fails_on_one_rank_leaves_both_serving(model, tmp_path):
    environment = sglang_audit.install(tmp_path / "fault", "exhaust_second_rank") | {
        "KVQ_PROFILE": "",
        "KVQ_PROFILE_DIR": str(tmp_path / "store"),
        "SGLANG_CPU_OMP_THREADS_BIND": "0|1",
    }
    with serving(model, tmp_path / "log", "--tp=2", **environment) as server:
        status = get(server, "status")
    assert (status["workers"], status["profile"]) == (2, None)
    assert "OutOfMemoryError('planted')" in status["warnings"][0]


def test_replicas_share_one_auto_profile_which_a_copy_under_another_name_reuses(model, tmp_path):
    store = tmp_path / "store"

    def start(name, folder):
        log = tmp_path / f"{name}.log"
        with serving(folder, log, KVQ_PROFILE="auto", KVQ_PROFILE_DIR=str(store)) as server:
            reply = decode_after_a_cached_prefix(server, key="secret")
            return get(server, "status"), log.read_text(), reply

    with ThreadPoolExecutor() as pool:
        first, second = pool.map(start, ("first", "second"), (model, model))
    third = start("third", shutil.copytree(model, tmp_path / "renamed"))
    (entry,) = store.iterdir()
    assert "kvq fits the precise recipe" in first[1] + second[1]
    assert "kvq reuses the profile" in third[1]
    for status, _, reply in (first, second, third):
        assert status["profile"] == first[0]["profile"]
        assert (status["profile"]["path"], status["warnings"]) == (
            str(entry / "profile.safetensors"),
            [],
        )
        errors = errors_of(model, reply)
        assert errors[0] < errors[1] / 3, errors


def test_other_weights_give_a_warning_and_another_order_of_channels_stops_it(model, tmp_path):
    succeed("calibrate", model, "--recipe=precise", "-o", tmp_path / "p")
    log, flags = tmp_path / "log", ["--profile", tmp_path / "p"]
    with serving(fine_tuned_copy(model, tmp_path / "tuned"), log, *flags) as server:
        (warning,) = get(server, "status")["warnings"]
    assert "fitted to other weights" in warning
    assert warning in log.read_text()
    with pytest.raises(RuntimeError), serving(reordered_copy(model, tmp_path / "new"), log, *flags):
        pass
    assert "layer 0 has its keys' channels in another order" in log.read_text()


def test_a_failure_is_quoted_and_keeps_the_old_file(model, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    (tmp_path / "p").write_text("old")
    line = refusal("calibrate", model, "-o", tmp_path / "p", *ENGINE, "--no-such-flag")
    assert "unrecognized arguments: --no-such-flag" in line
    (log,) = tmp_path.glob("kvq-*")
    assert str(log) in line
    assert (tmp_path / "p").read_text() == "old"


def test_an_interrupt_leaves_no_file_and_no_engine(model, tmp_path):
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    command = [*KVQ, "calibrate", model, "--recipe=precise", "-o", tmp_path / "p", *ENGINE]
    with subprocess.Popen(command, env=os.environ | {"TMPDIR": str(scratch)}) as process:
        while process.poll() is None and not list(scratch.glob("kvq-*/reporter")):
            time.sleep(0.02)
        started = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(signal.SIGTERM)
    assert (process.returncode, len(started) > 1) == (128 + signal.SIGTERM, True)
    assert not [one for one in started if one.is_running() and one.status() != psutil.STATUS_ZOMBIE]
    assert list(tmp_path.iterdir()) == [scratch]
    assert not list(scratch.glob("kvq-*"))
