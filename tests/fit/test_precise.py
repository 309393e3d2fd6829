import functools
import json

import pytest
import torch
import transformers
from torch.nn.functional import scaled_dot_product_attention

import kvq_plugin as kvq
from kvq_plugin.engines.live.attention import attend as plain_attention
from kvq_plugin.fit.candidates import candidates
from kvq_plugin.fit.moments import MomentSums
from kvq_plugin.fit.samples import Corpus
from kvq_plugin.fit.trial import Placement, Trial
from kvq_plugin.formats.fp8 import E4M3
from kvq_plugin.ops.attention.softmax import Softmax
from kvq_plugin.ops.attention.window import DEFAULT_TOKENS
from kvq_plugin.sources import text
from kvq_plugin.sources.huggingface.model import load_model
from kvq_plugin.sources.protocol import Attend
from support.commands import refusal, run, succeed
from support.models import save_model, save_model_with_key_offsets

ALL_STEPS = ["offset", "smoothing", "rotation", "feedback"]
ONE_LAYER = {"num_hidden_layers": 1, "initializer_range": 0.1}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0}
ATTEND = Attend(lambda *qkv: scaled_dot_product_attention(*qkv).transpose(1, 2), None, None, True)


@pytest.fixture(scope="module")
def short_text(tmp_path_factory):
    """Just enough for heads of 64, at one token a byte."""
    path = tmp_path_factory.mktemp("text") / "short.txt"
    path.write_text(text.CALIBRATION_TEXT.read_text()[10:3400])
    return path


def calibrated(model, folder, *flags):
    succeed("calibrate", model, "--recipe", "precise", "-o", folder / "p", *flags)
    return kvq.load_profile(folder / "p")


def gain_over_stock(model, folder, *flags, attention="stock"):
    flags = (f"--attention={attention}", "--no-recall", *flags)
    found = json.loads(succeed("verify", model, "--profile", folder / "p", "--json", *flags))
    assert found["clipped"]["profile"] == 0
    return found["kl"]["stock"] / found["kl"]["profile"]


def test_pythia_has_three_hundred_times_less_error(tmp_path):
    profile = calibrated("EleutherAI/pythia-14m", tmp_path)
    assert (profile.recipe.name, profile.recipe.max_model_len) == ("precise", 2048)
    assert [profile.steps(layer) for layer in range(6)] == [ALL_STEPS] * 6
    assert (
        gain_over_stock("EleutherAI/pythia-14m", tmp_path, "--length=2048", "--tokens=2048") > 300
    )


@pytest.mark.parametrize(
    ("model_type", "overrides", "gain"),
    [
        ("llama", {"head_dim": 80, "rope_parameters": YARN}, 1.4),
        ("gpt_neox", {"hidden_size": 192, "num_attention_heads": 2}, 3),  # 96, a quarter turned
        ("llama", {"head_dim": 256}, 1.6),
        ("gpt2", {"hidden_size": 80}, 1.3),  # 20, without RoPE
    ],
)
def test_any_head_size_and_rope(tmp_path, short_text, device, model_type, overrides, gain):
    """Random weights have little structure to gain from. Each bound is 15% under what was seen."""
    model = save_model(tmp_path / "model", model_type, **ONE_LAYER, **overrides)
    assert "feedback" in calibrated(
        model, tmp_path, "--text", short_text, "--device", device
    ).steps(0)
    assert gain_over_stock(model, tmp_path, "--tokens=1024", "--device", device) > gain


def test_a_fit_for_k_alone_is_the_better_one_under_kvq_attention(tmp_path, short_text):
    model = save_model(tmp_path / "model", "llama", initializer_range=0.1, head_dim=64)
    gains = {}
    for attention, recorded in (("stock", None), ("kvq", "kvq")):
        profile = calibrated(model, tmp_path, "--text", short_text, "--attention", attention)
        assert profile.recipe.attention == recorded
        gains[attention] = gain_over_stock(model, tmp_path, "--recent-tokens=0", attention="kvq")
    assert gains["kvq"] > gains["stock"] > 1


def test_the_fit_holds_at_positions_far_past_the_text(tmp_path, short_text):
    model = save_model_with_key_offsets(
        tmp_path / "model", num_hidden_layers=1, max_position_embeddings=8192
    )
    calibrated(model, tmp_path, "--text", short_text)
    assert gain_over_stock(model, tmp_path, "--length=8192") > 5


@pytest.mark.parametrize(
    ("model_type", "overrides"),
    [("gemma2", {}), ("gpt_oss", {"num_local_experts": 4})],
    ids=["capped logits", "sinks"],
)
def test_no_offset_where_the_level_of_the_logits_matters(
    tmp_path, short_text, model_type, overrides
):
    model = save_model(tmp_path / "model", model_type, head_dim=32, **ONE_LAYER, **overrides)
    steps = calibrated(model, tmp_path, "--text", short_text).steps(0)
    assert steps == ["smoothing", "rotation", "feedback"]


def test_layers_that_share_keys_keep_scales_alone(tmp_path, short_text):
    overrides = {
        "head_dim": 32,
        "num_kv_shared_layers": 1,
        "layer_types": ["full_attention"] * 3,
        "vocab_size_per_layer_input": 256,
        "activation_sparsity_pattern": [0.0] * 3,
    }
    model = save_model(tmp_path / "model", "gemma3n_text", **overrides)
    profile = calibrated(model, tmp_path, "--text", short_text)
    assert (list(profile.layers), list(profile.shaping)) == ([0, 1, 2], [0])


def random_layer(key_offset):
    q, k, v = torch.randn(3, 1, 2, 200, 16)
    return q, k + key_offset, v


def fitted(q, k, v):
    sums = MomentSums()
    sums.add(q, k, v, ATTEND)
    return candidates(sums.means(), may_offset=True)


def chosen(found, near, far):
    trial = Trial(found, 2, E4M3, rounds_query=True)
    trial.add(*near, ATTEND, Placement.START)
    trial.add(*far, ATTEND, Placement.END)
    return trial.best()


def test_a_step_that_hurts_in_any_placement_is_dropped_for_that_head_alone():
    found = fitted(*random_layer(20))
    assert chosen(found, random_layer(20), random_layer(20)).offset.any(1).all()
    moved = random_layer(torch.tensor([20, 0]).view(2, 1, 1))
    assert chosen(found, random_layer(20), moved).offset.any(1).tolist() == [True, False]


def test_a_fit_for_kvqs_attention_scores_its_candidates_with_the_window():
    """Here every query sees only its window, so the cached keys' rounding decides nothing."""
    near = functools.partial(plain_attention, Softmax(0.25, DEFAULT_TOKENS, None, None))
    attend, layer = Attend(near, None, DEFAULT_TOKENS, True, with_recent=near), random_layer(0)
    errors = {}
    for rounds_query in (True, False):
        trial = Trial(fitted(*layer)[-1:], 2, E4M3, rounds_query=rounds_query)
        trial.add(*layer, attend, Placement.START)
        errors[rounds_query] = trial._errors.sum()
    assert errors[False] < errors[True] / 1000


def test_a_head_whose_fit_fails_has_no_matrix_and_costs_no_other():
    sums = MomentSums()
    sums.add(*random_layer(20), ATTEND)
    moments = sums.means()
    moments.key_spread[0] = -moments.key[0]
    full = candidates(moments, may_offset=True)[0]
    full.check()
    assert [head.equal(torch.eye(16).half()) for head in full.mixing[:, 1]] == [True, False]


def test_a_dead_head_and_a_huge_query_give_a_valid_shaping():
    q, k, v = random_layer(1)
    q[:, 0], k[:, 0], q[:, 1], k[..., 3] = 0, 0, q[:, 1] * 1e5, 0
    found = fitted(q, k, v)
    assert [bool(one.transforms) for one in found] == [True, True, True, False]
    for shaping in found[:-1]:
        shaping.check()


def test_samples_reach_the_whole_context_and_hold_text_out(tiny_model):
    corpus = Corpus(text.CALIBRATION_TEXT, load_model(str(tiny_model)).tokenizer, 32768, 256)
    fitted, held_out = (list(corpus.samples(held_out=it)) for it in (False, True))
    assert all((sample.positions.diff() > 0).all() for sample in fitted + held_out)
    far = torch.cat([sample.positions[:-1] for sample in fitted if sample.has_gaps])
    assert far.float().histc(16, 0, 32768).min() > len(far) / 48
    fitted, held_out = ({tuple(one.tokens) for one in some} for some in (fitted, held_out))
    assert 0 < len(held_out) < len(fitted)
    assert not held_out & fitted


def test_the_built_in_text_is_enough_for_heads_of_256(tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    copy = tmp_path / "copy.jsonl"  # which is judged as a user's file is
    copy.write_bytes(text.CALIBRATION_TEXT.read_bytes())
    assert Corpus(copy, tokenizer, 8192, 256).warning is None
    assert "too little text" in Corpus(copy, tokenizer, 8192, 1024).warning


@pytest.mark.parametrize("contents", [" the" * 1000, "hello world " * 500, "Too little. " * 12])
def test_too_little_variety_is_made_up_from_the_built_in_text(tmp_path, contents):
    model = save_model_with_key_offsets(tmp_path / "model", num_hidden_layers=1)
    (tmp_path / "text.txt").write_text(contents)
    flags = ["--recipe", "precise", "--text", tmp_path / "text.txt"]
    assert "too little text" in run("calibrate", model, "-o", tmp_path / "p", *flags).stderr
    assert gain_over_stock(model, tmp_path, "--tokens=1024") > 5


def test_enough_text_gives_no_warning(tmp_path, short_text):
    model = save_model(tmp_path / "model", **ONE_LAYER)
    for flags in ([], ["--text", short_text]):
        result = run("calibrate", model, "--recipe", "precise", "-o", tmp_path / "p", *flags)
        assert (result.exit_code, "kvq:" in result.stderr) == (0, False)


@pytest.mark.parametrize("length", [8, 40])
def test_a_context_shorter_than_a_sample(tmp_path, short_text, length):
    model = save_model(tmp_path / "model", **ONE_LAYER)
    flags = ["--text", short_text, "--max-model-len", length]
    assert calibrated(model, tmp_path, *flags).recipe.max_model_len == length


def test_longrope_is_fitted_and_verified_with_the_long_factors(tmp_path, short_text):
    factors = {"short_factor": [1.0] * 32, "long_factor": [8.0] * 32, "rope_theta": 1e4}
    model = save_model(
        tmp_path / "model", "phi3", **ONE_LAYER, original_max_position_embeddings=600,
        max_position_embeddings=4800, rope_parameters={"rope_type": "longrope", **factors},
    )  # fmt: skip
    calibrated(model, tmp_path, "--text", short_text)
    assert gain_over_stock(model, tmp_path, "--tokens=1024") > 1.2


def test_a_model_in_16_bits_gets_as_good_a_fit(tmp_path, short_text):
    model = save_model_with_key_offsets(tmp_path / "model", num_hidden_layers=1)
    gains = []
    for dtype in ("float32", "bfloat16"):
        profile = calibrated(model, tmp_path, "--text", short_text, "--dtype", dtype)
        assert profile.recipe.dtype == dtype
        gains.append(gain_over_stock(model, tmp_path, "--tokens=1024"))
    assert gains[1] > 0.8 * gains[0]


def test_refusals(tiny_model, short_text, tmp_path):
    (tmp_path / "tiny.txt").write_text("Too few words.")
    command = ["calibrate", "--recipe", "PRECISE", "-o", tmp_path / "p"]
    assert "too little text" in refusal(*command, tiny_model, "--text", tmp_path / "tiny.txt")
    learned = save_model(tmp_path / "gpt2", "gpt2", **ONE_LAYER)
    assert "the model holds 1024 tokens" in refusal(*command, learned, "--max-model-len=2000")
    assert "at most" in refusal(*command, tiny_model, "--max-model-len", 10**19)
    assert not (tmp_path / "p").exists()

    succeed(*command, learned, "--text", short_text, "--max-model-len=200")
    line = refusal("verify", learned, "--profile", tmp_path / "p")
    assert "fitted for up to 200 tokens, not 512" in line
