import base64
import dataclasses
import hashlib
import json
import re

import pytest
import torch

import kvq_plugin as kvq
from kvq_plugin.evaluate import recall, verify
from kvq_plugin.profile.digest import digest
from kvq_plugin.profile.native import save_profile
from kvq_plugin.sources import text
from kvq_plugin.sources.huggingface import precision, tap
from kvq_plugin.sources.huggingface.model import load_model
from kvq_plugin.sources.protocol import unchanged
from support.commands import refusal, run, succeed
from support.models import make_profile, save_model


@pytest.fixture(scope="module")
def profile_path(tiny_model, tmp_path_factory):
    path = tmp_path_factory.mktemp("profile") / "p.safetensors"
    succeed("calibrate", tiny_model, "-o", path)
    return path


def command(model, profile, *flags):
    return ["verify", model, "--profile", profile, "--tokens", 512, "--no-recall", *flags]


def test_a_calibrated_profile_matches_stock_and_fp8_queries_cost_more(tiny_model, profile_path):
    with_q, without_q = (
        json.loads(
            succeed(*command(tiny_model, profile_path, "--json", "--attention=stock", *flags))
        )
        for flags in ([], ["--no-fp8-query"])
    )
    assert with_q["verdict"] == "same"
    assert with_q["kl"]["profile"] == pytest.approx(with_q["kl"]["stock"], rel=0.15)
    assert 0 < without_q["kl"]["stock"] < with_q["kl"]["stock"]
    assert 0.3 < with_q["top1"]["stock"] < 1
    assert with_q["clipped"] == {"stock": 0, "profile": 0}


def test_a_profile_that_clips_exits_with_1(tiny_model, profile_path, tmp_path):
    profile = kvq.load_profile(profile_path)
    profile.layers[0] = dataclasses.replace(profile.layers[0], k_scale=torch.tensor([0.002]))
    save_profile(profile, tmp_path / "small")
    result = run(*command(tiny_model, tmp_path / "small", "--json"))
    assert result.exit_code == 1
    assert json.loads(result.stdout)["clipped"]["profile"] > 1000


def test_a_profile_that_is_a_quarter_worse_is_called_worse(tiny_model, profile_path, monkeypatch):
    scored = verify.score

    def a_quarter_worse(*arguments):
        scores = scored(*arguments)
        scores[0, -1] = 1.25 * scores[0, -2]
        return scores

    monkeypatch.setattr(verify, "score", a_quarter_worse)
    result = run(*command(tiny_model, profile_path, "--json"))
    assert (result.exit_code, json.loads(result.stdout)["verdict"]) == (1, "worse")


@pytest.mark.parametrize(
    ("error", "said"), [(MemoryError(), "kvq: out of memory"), (KeyError("x"), "KeyError")]
)
def test_a_crash_does_not_exit_as_a_worse_profile_does(
    tiny_model, profile_path, monkeypatch, error, said
):
    def crash(*_):
        raise error

    monkeypatch.setattr(verify, "score", crash)
    result = run(*command(tiny_model, profile_path))
    assert result.exit_code == 3
    assert result.stderr.splitlines()[-1].startswith(said)


def test_says_in_which_dtype_it_ran(tiny_model, profile_path, monkeypatch):
    def dtype(*flags):
        return json.loads(succeed(*command(tiny_model, profile_path, "--json", *flags)))["dtype"]

    assert (dtype(), dtype("--dtype", "Float16")) == ("float32", "float16")
    assert "--dtype must be" in refusal(*command(tiny_model, profile_path, "--dtype", "fp8"))
    monkeypatch.setattr(precision, "free_bytes", lambda _: 2**20)
    assert dtype("--device", "cpu") == "bfloat16"
    assert "bfloat16" in succeed(*command(tiny_model, profile_path))


@pytest.mark.parametrize(
    ("model_type", "overrides"),
    [("gemma2", {"sliding_window": 40}), ("mistral", {"sliding_window": 40})],
    ids=["capped logits", "window"],
)
@torch.inference_mode()
def test_long_sequences_attend_a_few_queries_at_a_time(
    tmp_path, monkeypatch, model_type, overrides
):
    folder = save_model(tmp_path, model_type, initializer_range=0.1, head_dim=32, **overrides)
    model, tokens = load_model(str(folder), device="cpu"), torch.randint(256, (600,)).tolist()
    whole = model.run(unchanged, tokens)
    monkeypatch.setattr(tap, "MAX_WHOLE_MASK_TOKENS", 512)
    with torch.profiler.profile(record_shapes=True) as profile:
        in_pieces = model.run(unchanged, tokens)
    torch.testing.assert_close(in_pieces, whole, atol=1e-4, rtol=1e-4)
    shapes = [shape for event in profile.events() for shape in event.input_shapes]
    assert any(shape[-2:] == [tap.QUERIES_AT_ONCE, 600] for shape in shapes)
    assert not any(shape[-2:] == [600, 600] for shape in shapes)


def test_a_profile_rescues_a_model_whose_values_pass_448(tiny_model, tmp_path):
    model = load_model(str(tiny_model), device="cpu")
    for layer in model.network.model.layers:
        layer.self_attn.v_proj.weight.data *= 1024
        layer.self_attn.o_proj.weight.data /= 1024
    for part in (model.network, model.tokenizer):
        part.save_pretrained(tmp_path)
    succeed("calibrate", tmp_path, "-o", tmp_path / "p")
    result = json.loads(succeed(*command(tmp_path, tmp_path / "p", "--json")))
    assert result["verdict"] == "better"
    assert result["kl"]["stock"] > 5 * result["kl"]["profile"]


@pytest.mark.parametrize(
    ("model_type", "overrides"),
    [("gemma2", {"final_logit_softcapping": 0.5}), ("granite", {"logits_scaling": 4.0})],
)
@torch.inference_mode()
def test_logits_in_pieces_equal_the_models_own(tmp_path, model_type, overrides):
    model, tokens = (
        load_model(str(save_model(tmp_path, model_type, **overrides)), device="cpu"),
        list(range(40)),
    )
    pieces = [model.log_probs(part) for part in model.run(unchanged, tokens).split(16, dim=1)]
    torch.testing.assert_close(
        torch.cat(pieces), model.network(model.inputs(tokens)).logits[0].log_softmax(-1)
    )


def test_perplexity_is_the_models_loss_and_logits_come_in_pieces(tiny_model, profile_path):
    model, widths = load_model(str(tiny_model), device="cpu"), []
    hook = model.network.lm_head.register_forward_hook(
        lambda *call: widths.append(call[2].shape[1])
    )
    result = verify.verify(model, kvq.load_profile(profile_path), length=1000, max_tokens=1000)
    hook.remove()
    assert max(widths) == verify.POSITIONS_AT_ONCE
    inputs = model.inputs(next(text.sequences(text.VERIFICATION_TEXT, model.tokenizer, 1000)))
    loss = model.network(inputs, labels=inputs).loss
    assert result.perplexity["unquantised"] == pytest.approx(loss.exp().item(), rel=1e-4)


def test_the_report_has_both_plots_and_keeps_names_as_text(tiny_model, profile_path, tmp_path):
    model = tmp_path / "<b>model"
    save_model(model, initializer_range=0.1)
    succeed(*command(model, profile_path, "--report", tmp_path / "r.html"))
    page = (tmp_path / "r.html").read_text()
    assert page.count("data:image/svg+xml") == 2
    assert "&lt;b&gt;model" in page
    assert "<b>" not in page
    assert digest(kvq.load_profile(profile_path)) in page
    assert re.search(r'class="verdict">The profile is [^.]+\. That holds for [^.]+\.</p>', page)
    for plot in re.findall(r'base64,([^"]+)', page):
        assert "10^{-" in base64.b64decode(plot).decode()  # a log axis's label


def test_bad_input_is_named(tiny_model, profile_path, tmp_path):
    save_profile(make_profile(layers=5), tmp_path / "other")
    (tmp_path / "short.txt").write_text("Too short.")
    assert "layers 5 against 3" in refusal(*command(tiny_model, tmp_path / "other"))
    assert "holds 1024 tokens" in refusal(*command(tiny_model, profile_path, "--length", 2000))
    assert "too little text" in refusal(
        *command(tiny_model, profile_path, "--text", tmp_path / "short.txt")
    )
    assert (
        "flatters"
        in run(*command(tiny_model, profile_path, "--text", text.CALIBRATION_TEXT)).stderr
    )


def test_without_a_profile_it_measures_the_flag_alone_and_what_the_window_adds(tiny_model):
    def found(*flags):
        return json.loads(succeed("verify", tiny_model, "--tokens", 512, "--json", *flags))

    default, none, whole = (
        found(*flags)
        for flags in ([], ["--recent-tokens=0", "--no-fp8-query"], ["--recent-tokens=1024"])
    )
    assert (list(default["kl"]), default["verdict"]) == (["stock", "kvq"], "better")
    assert none["kl"]["kvq"] == none["kl"]["stock"] > default["kl"]["kvq"]
    assert abs(whole["kl"]["kvq"]) < 1e-6
    assert abs(whole["recall"]["kl"]["kvq"]) < 1e-6 < default["recall"]["kl"]["kvq"]
    assert "give a --profile" in refusal("verify", tiny_model, "--attention", "stock")


def test_a_profile_is_judged_against_the_flag_alone(tiny_model, profile_path):
    found = json.loads(succeed(*command(tiny_model, profile_path, "--json")))
    assert found["kl"]["profile"] < found["kl"]["stock"] - found["noise"]
    assert found["verdict"] == "same"


@pytest.mark.parametrize("is_lazy", [False, True])
@pytest.mark.parametrize(
    ("model_type", "overrides"),
    [("llama", {}), ("gemma2", {"sliding_window": 40}), ("mistral", {"sliding_window": 5})],
)
@torch.inference_mode()
def test_each_query_reads_only_its_own_last_tokens_unrounded(
    tmp_path, monkeypatch, model_type, overrides, is_lazy
):
    monkeypatch.setattr(tap, "MAX_WHOLE_MASK_TOKENS", 100 if is_lazy else 1000)
    folder = save_model(tmp_path, model_type, initializer_range=0.1, head_dim=32, **overrides)

    def check(layer, q, k, v, attend):
        far = [torch.randn_like(k), torch.randn_like(v)]
        found = attend.with_recent(q, *far, k, v, 8)
        for token in (0, 7, 8, 255, 256, 299):
            is_recent = (torch.arange(300) > token - 8)[:, None]
            mixed = (near.where(is_recent, old) for near, old in zip((k, v), far, strict=True))
            torch.testing.assert_close(
                found[:, token], attend(q, *mixed)[:, token], atol=1e-4, rtol=1e-4
            )
        return found

    load_model(str(folder), device="cpu").run(check, torch.randint(256, (300,)).tolist())


def test_the_recall_text_repeats_each_code_and_shrinks_to_fit(tiny_model):
    tokenizer = load_model(str(tiny_model), device="cpu").tokenizer
    whole, short = (recall.recall_text(tokenizer, room) for room in (10_000, 600))
    assert len(whole.copied) == 60 * recall.DIGITS
    assert 400 < len(short.tokens) <= 600
    digits = tokenizer.decode([short.tokens[place] for place in short.copied])
    first_list = tokenizer.decode(short.tokens[: short.copied[0]])
    assert all(digits[start : start + 6] in first_list for start in range(0, len(digits), 6))
    assert recall.recall_text(tokenizer, 100) is None
    # Recordings of `kvq compare` hold these prompts.
    assert hashlib.sha256(bytes(whole.tokens + short.tokens)).hexdigest()[:16] == "a1956cecd5a86f40"


@pytest.mark.parametrize("length", [128, 512, 32_768])
def test_codes_fill_the_length_and_are_asked_from_all_over_it(tiny_model, length):
    tokenizer = load_model(str(tiny_model), device="cpu").tokenizer
    found = recall.filled_recall_text(tokenizer, length)
    assert min(length - 48, 0.98 * length) < len(found.tokens) <= length
    listed, repeated = (
        re.findall(r"([a-z]{6}):\D(\d{6})", "".join(tokenizer.convert_ids_to_tokens(part)))
        for part in (found.tokens[: found.repeat_start], found.tokens[found.repeat_start :])
    )
    assert len(dict(listed)) == len(listed)
    assert len(repeated) == min(len(listed) // 2, 256)
    assert [code for _, code in repeated] == [code for _, code in found.asked]
    places = [listed.index(line) / len(listed) for line in repeated]
    assert length < 512 or min(places) < 0.2 < 0.8 < max(places)


def test_recall_follows_the_length_and_counts_whole_codes(tmp_path, monkeypatch):
    model = load_model(str(save_model(tmp_path, max_position_embeddings=4096)), device="cpu")
    (path := tmp_path / "short.txt").write_text("A kettle sings on the stove. " * 5)
    codes = recall.filled_recall_text(model.tokenizer, 3000)
    guesses = torch.tensor([*codes.tokens[1:], 0])
    guesses[codes.copied[2] - 1] = 0  # One digit of one code is wrong.

    def run_without_error(self, tap, tokens, positions=None):
        if tokens == codes.tokens:
            return guesses[None, :, None]
        return real_run(self, tap, tokens, positions).argmax(-1, keepdim=True)

    real_run = type(model).run
    monkeypatch.setattr(type(model), "run", run_without_error)
    monkeypatch.setattr(
        type(model), "log_probs", lambda _, top: torch.eye(256)[top[0, :, 0]].log_softmax(-1)
    )
    found = verify.verify(model, None, path, length=3000, max_tokens=128).recall
    assert 2900 < found.tokens <= 3000
    assert found.recalled["kvq"] == pytest.approx(1 - 1 / found.codes)
    assert found.correct["kvq"] == pytest.approx(1 - 1 / (6 * found.codes))


def test_max_kl_is_a_gate_and_kvq_without_a_profile_is_judged_by_it(tiny_model):
    flags = ["verify", tiny_model, "--tokens=128", "--length=128", "--no-recall"]
    kl = json.loads(succeed(*flags, "--json"))["kl"]["kvq"]
    assert "KVQ_PROFILE=none is enough" in succeed(*flags, f"--max-kl={1.01 * kl}")
    failed = run(*flags, f"--max-kl={0.99 * kl}")
    assert (failed.exit_code, "is above --max-kl" in failed.stderr) == (1, True)
    assert "needs the default profile: leave KVQ_PROFILE unset" in failed.stdout
    assert "0 or more" in refusal(*flags, "--max-kl=nan")
