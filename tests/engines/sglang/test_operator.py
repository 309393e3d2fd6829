"""What an operator does with SGLang's real server, on the CPU: check, compare and watch it."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from kvq_plugin.evaluate.compare import recording
from support.commands import succeed
from support.models import save_model_with_key_offsets
from support.operator import assert_as_checked, send_ordinary_text
from support.other_weights import other_keys_copy
from support.sglang_cpu import FLAGS, NEEDS_SGLANG, get, serving

pytestmark = NEEDS_SGLANG

OURS = ["--profile=bundled", "--dtype=bfloat16"]
OFTEN = {"KVQ_SAMPLING_PERCENT": "50"}
MANUAL = Path(__file__).parents[3] / "docs/quality.md"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    model = save_model_with_key_offsets(tmp_path_factory.mktemp("model"))
    succeed("calibrate", model, "--recipe=precise", "-o", model / "kvq.profile")
    return model


@pytest.fixture(scope="module")
def server(model, tmp_path_factory):
    log = tmp_path_factory.mktemp("server") / "log"
    with serving(model, log, *OURS, backend="fa3", **OFTEN) as server:
        yield server


def test_check_foresees_the_start_and_the_log_says_how_to_open_the_page(model, server):
    flags = ["--engine=sglang", *OURS, *(flag for flag in FLAGS if flag != "--device=cpu")]
    outcome = assert_as_checked(get(server, "status"), model, *flags)
    info = json.loads(server.request("/server_info", key="secret")[1])
    assert outcome["capacity"]["tokens"] == info["max_total_num_tokens"]
    assert f"run: kvq admin --url {server.url}\n" in server.log.read_text()


def test_the_live_error_is_the_fits_on_ordinary_text(server):
    assert get(server, "status")["error_drift"] is None  # The warm-up counts for nothing.
    send_ordinary_text(server)
    status = get(server, "status")
    assert all(layer["live_error"]["samples"] > 1 for layer in status["layers"])
    assert 0.7 < status["error_drift"] < 1.4
    metrics = server.request("/v1/kvq/metrics", key="secret")[1].decode()
    assert f"kvq_error_drift {status['error_drift']}" in metrics


def test_the_live_error_drifts_under_a_profile_of_other_weights(model, tmp_path):
    with serving(other_keys_copy(model, tmp_path / "other"), tmp_path / "log", *OURS) as other:
        send_ordinary_text(other)
        assert get(other, "status")["error_drift"] > 4


def test_compare_with_a_recording_of_a_16_bit_cache(model, server, tmp_path, monkeypatch):
    for side in ("BASELINE", "CANDIDATE"):
        monkeypatch.setenv(f"KVQ_{side}_KEY", "secret")
    sizes = ["--prompts=6", "--length=400", "--new-tokens=12", "--rounds=2", "--concurrency=2"]
    file, flags = tmp_path / "bf16.json", ["--kv-cache-dtype=bfloat16", "--dtype=bfloat16"]
    with serving(model, tmp_path / "log", *flags) as baseline:
        succeed("compare", baseline.url, "--record", file, *sizes)
        itself = json.loads(succeed("compare", file, baseline.url, "--json"))
    assert itself["kl"]["value"] < 1e-3
    # Half of this vocabulary is pieces of characters, and all 20 are still told apart.
    positions = [position for reply in recording.load(file).replies for position in reply]
    assert {len(dict(position.log_probs)) for position in positions} == {20}
    found = json.loads(succeed("compare", file, server.url, "--json"))
    print(found)
    assert (found["requests"], found["tokens"] > 20) == (12, True)
    assert 0 < found["kl"]["value"] < 0.02
    assert found["candidate"]["output_tokens_per_second"]["value"] > 0
    assert found["baseline"]["setup"] == "kvq's mode is inactive"
    assert found["candidate"]["setup"].startswith("kvq's mode is attention, precise profile")
    assert [found[side]["has_ids"] for side in ("baseline", "candidate")] == [True, True]
    assert [found[side]["is_quantised"] for side in ("baseline", "candidate")] == [False, True]


@pytest.mark.skipif("KVQ_TEST_LM_EVAL" not in os.environ, reason="needs lm-eval")
def test_the_manuals_recipe_for_lm_eval(model, server, tmp_path):
    manual = MANUAL.read_text()
    (task,) = re.findall(r"```yaml\n(.*?)```", manual, re.DOTALL)
    (command,) = re.findall(r"^OPENAI_API_KEY=\S+ lm_eval (.*?)\n```", manual, re.DOTALL | re.M)
    command = command.replace("\\\n", "").replace("http://127.0.0.1:8000", server.url)
    (tmp_path / "mine.yaml").write_text(task)
    (tmp_path / "questions.jsonl").write_text('{"question": "Why?", "answer": "So."}\n' * 2)
    before = get(server, "scales/0")["tokens"]
    environment = {"PYTHONPATH": os.environ["KVQ_TEST_LM_EVAL"], "OPENAI_API_KEY": "secret"}
    words = shlex.split(command.replace("MODEL", str(model)).replace("gsm8k", "mine.yaml"))
    subprocess.run(
        [sys.executable, "-m", "lm_eval", *words],
        cwd=tmp_path,
        env=os.environ | environment | {"HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "1"},
        check=True,
    )
    (results,) = tmp_path.glob("scores/**/results*.json")
    assert json.loads(results.read_text())["n-samples"]["mine"]["effective"] == 2
    assert get(server, "scales/0")["tokens"] > before
