"""What `kvq verify` concludes, and for which server."""

import json

import pytest

from kvq_plugin.errors import InputError
from kvq_plugin.evaluate import report, verify
from kvq_plugin.evaluate.verification import Verification
from kvq_plugin.fit import precise
from kvq_plugin.profile.native import save_profile
from support.architectures import save_gemma3
from support.commands import refusal, run, succeed
from support.models import (
    make_kvq4_profile,
    make_profile,
    save_gemma4,
    save_model,
    save_model_with_key_offsets,
)
from support.reordered_models import save_llama4

SHORT = ["--tokens=128", "--length=128", "--no-recall"]
MANY_ROWS = {"num_attention_heads": 32, "num_key_value_heads": 1, "head_dim": 16}


def verified(model, *flags):
    result = run("verify", model, *SHORT, "--json", *flags)
    return json.loads(result.stdout), result


def test_the_default_is_fitted_in_memory_and_judged(tmp_path, monkeypatch):
    monkeypatch.delenv("KVQ_PROFILE")
    model = save_model_with_key_offsets(tmp_path, num_hidden_layers=1)
    found, bare = verified(model)[0], verified(model, "--profile=None")[0]
    assert (found["is_default_profile"], found["verdict"]) == (True, "better")
    assert found["kl"] == bare["kl"] | {"profile": found["kl"]["profile"]}
    assert (bare["is_default_profile"], list(bare["kl"])) == (False, ["stock", "kvq"])
    said = report.summary(Verification(**found | {"max_kl": found["kl"]["profile"]}))
    assert said.startswith("The default is enough")
    assert "KVQ_PROFILE=none is not enough" in said


def test_a_failed_fit_leaves_fp8_without_a_profile_and_says_why(tiny_model, monkeypatch):
    def fail(*_, **__):
        raise InputError("layer 0 produced NaN")

    monkeypatch.setattr(precise, "calibrate", fail)
    found, result = verified(tiny_model, "--profile=auto")
    assert (list(found["kl"]), found["fit_failure"]) == (["stock", "kvq"], "layer 0 produced NaN")
    assert "the same as KVQ_PROFILE=none: layer 0 produced NaN" in result.stderr
    assert "produced NaN" in refusal("verify", tiny_model, "--profile=auto", "--cache=kvq4")


def test_enough_is_said_only_of_kvqs_attention_and_of_this_length(tiny_model):
    kl = verified(tiny_model)[0]["kl"]
    said = succeed("verify", tiny_model, *SHORT, f"--max-kl={(kl['kvq'] + kl['stock']) / 2}")
    (headline,) = (line for line in said.splitlines() if "is enough" in line)
    assert headline.endswith("That holds for up to 128 tokens, where kvq's attention serves.")
    assert "KVQ_PROFILE=none is stock FP8, whose KL is above" in said
    assert "`kvq check` says whether it serves with your card" in said


@pytest.mark.parametrize(
    ("shape", "flags", "mode", "reason"),
    [
        ({}, [], " Stock", "KVQ_ATTENTION is stock"),
        ({"head_dim": 520}, [], "kvq", "head size, 520"),
        ({"head_dim": 20}, [], "", "head size, 20"),
        ({"model_type": "falcon", "alibi": True}, ["--max-kl=0.001"], "", "ALiBi"),
    ],
)
def test_where_the_engine_attends_no_profile_is_stock_fp8(
    tmp_path, monkeypatch, shape, flags, mode, reason
):
    monkeypatch.setenv("KVQ_ATTENTION", mode)
    found, result = verified(save_model(tmp_path, initializer_range=0.1, **shape), *flags)
    assert found["kl"]["kvq"] == found["kl"]["stock"] > found["max_kl"]
    assert (found["flag_is_enough"], found["recent_tokens"]) == (False, 0)
    assert [reason in one for one in found["engine_attention"].values()] == [True] * 3
    assert "3 of 3 layers keep the engine's attention" in result.stderr


def test_many_rows_and_draft_tokens_are_measured_with_kvqs_attention(tmp_path, monkeypatch):
    model = save_model(tmp_path, initializer_range=0.1, **MANY_ROWS)
    (found, _), (drafting, _) = verified(model), verified(model, "--draft-tokens=16")
    assert (drafting["engine_attention"], drafting["verdict"]) == ({}, "better")
    assert found["kl"]["kvq"] < drafting["kl"]["kvq"]
    monkeypatch.setenv("KVQ_ATTENTION", "ours")
    assert "KVQ_ATTENTION must be" in refusal("verify", model)


@pytest.mark.parametrize(
    "save", [save_llama4, save_gemma3, lambda folder: save_gemma4(folder, num_kv_shared_layers=2)]
)
def test_local_chunks_images_and_shared_caches_are_measured_with_kvqs_attention(tmp_path, save):
    assert verified(save(tmp_path), "--profile=none")[0]["engine_attention"] == {}


def test_each_layer_is_measured_with_the_attention_that_serves_it(tmp_path):
    model, layers = save_gemma4(tmp_path, global_head_dim=520), ["1", "3"]
    found, _ = verified(model, "--recent-tokens=128", "--report", tmp_path / "r.html")
    reasons = found["engine_attention"]
    assert [layer for layer in reasons if "head size, 520" in reasons[layer]] == layers
    # That window leaves hardly any error in the layers where kvq attends.
    errors, stock = (found["error_by_layer"][name] for name in ("kvq", "stock"))
    assert [layer for layer in errors if errors[layer] > stock[layer] / 20] == layers


def test_a_kvq4_cache_that_no_engine_would_start_with_is_named(tiny_model, tmp_path, monkeypatch):
    save_profile(make_kvq4_profile(), tmp_path / "p")
    assert verified(tiny_model, "--profile", tmp_path / "p")[0]["refusal"] is None
    monkeypatch.setenv("KVQ_ATTENTION", "stock")
    _, result = verified(tiny_model, "--profile", tmp_path / "p")
    assert "would not start: layer 0 cannot have a kvq4 cache: KVQ_ATTENTION" in result.stderr


@pytest.mark.parametrize("flag", ["--recent-tokens=128", "--length=32", "--length=36", "--text"])
def test_sequences_inside_the_window_give_no_verdict(tiny_model, tmp_path, flag):
    flags = [flag]
    if flag == "--text":  # Short prompts hide the error of one long one.
        prompts = ["Why is the sky blue?"] * 8 + ["A kettle sings on the stove. " * 4]
        (tmp_path / "t.jsonl").write_text("\n".join(json.dumps({"prompt": p}) for p in prompts))
        flags += [tmp_path / "t.jsonl", "--tokens=512"]
    found, result = verified(tiny_model, *flags, "--max-kl=1")
    assert (found["flag_is_enough"], found["is_inside_window"], result.exit_code) == (None, True, 1)
    assert "inside the recent window" in result.stderr


def test_no_verdict_is_said_in_words_too(tiny_model):
    said = succeed("verify", tiny_model, *SHORT, "--recent-tokens=128")
    assert ("No verdict" in said, "enough" in said) == (True, False)


def test_a_profile_that_beats_no_profile_but_not_stock_is_worse(tiny_model, tmp_path, monkeypatch):
    save_profile(make_profile(), tmp_path / "p")
    scored = verify.score

    def flag_worst(*arguments):
        scores = scored(*arguments)
        scores[0, 2], scores[0, 3] = 4 * scores[0, 1], 2 * scores[0, 1]
        return scores

    monkeypatch.setattr(verify, "score", flag_worst)
    flags = ["--profile", tmp_path / "p", "--tokens=512"]
    found, result = verified(tiny_model, *flags)
    verdicts = {name: one["verdict"] for name, one in found["against"].items()}
    assert verdicts == {"stock": "worse", "kvq": "better"}
    assert (found["verdict"], result.exit_code) == ("worse", 1)
    assert "profile is worse than stock FP8" in run("verify", tiny_model, *SHORT, *flags).stdout
