"""The quality suite's prompts, figures and refusals. tests/engines/vllm runs its engines."""

import json
import math
import shutil

import pytest
import transformers
from huggingface_hub import constants

from kvq_plugin.bench.quality import report, runs
from kvq_plugin.bench.quality.caches import Cache
from kvq_plugin.bench.quality.default_text import default_text
from kvq_plugin.bench.quality.figures import summarise
from kvq_plugin.bench.quality.plan import make_plans
from kvq_plugin.bench.quality.prompts import make_prompts
from kvq_plugin.errors import InputError
from support.commands import refusal
from support.models import editing, save_model

QUALITY = ("--suite", "quality")


def plan_of(model, length="256", text=None, tokens=4, flags=()):
    (plan,) = make_plans(str(model), [length], text, tokens, list(flags))
    return plan


def run_of(plan, cache, chances, answers):
    """In each of two spans, every position gives the first of two tokens that chance."""
    spans = [[[(0, math.log(one)), (1, math.log(1 - one))]] * 2 for one in chances]
    measured = runs.Measured(
        served_by="a backend", warnings=[], capacity=1000, top_tokens=spans, answers=answers
    )
    return runs.Run(settings=plan.settings, cache=cache, measured=measured)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (QUALITY, "needs a model"),
        ((*QUALITY, "--", "--enforce-eager"), "needs a model"),
        (("MODEL",), "need --suite quality"),
        (("--suite=write", "--length=32k"), "need --suite quality"),
        ((*QUALITY, "--suite=write", "MODEL"), "runs alone"),
        ((*QUALITY, "/no/such/folder"), "neither a folder nor a hub name"),
        ((*QUALITY, "EMPTY"), "cannot load"),
        ((*QUALITY, "MODEL", "--length=2k"), "2,048 is past the model's context of 1,024"),
        ((*QUALITY, "MODEL", "--length=long"), "--length must be 128 or more"),
        ((*QUALITY, "MODEL", "--length=64"), "--length must be 128 or more"),
        ((*QUALITY, "MODEL", "--text=/no/such/file"), "No such file"),
        ((*QUALITY, "MODEL", "--", "--max_model_len", "512"), "use --length"),
    ],
)
def test_bad_input_is_refused(tiny_model, tmp_path, arguments, cause):
    words = [{"MODEL": tiny_model, "EMPTY": tmp_path}.get(one, one) for one in arguments]
    assert cause in refusal("bench", "-o", tmp_path / "out", *words)
    assert not (tmp_path / "out").exists()


def test_the_default_length_is_cut_to_the_models(tiny_model):
    (plan,) = make_plans(str(tiny_model), [], None, 4, [])
    assert plan.settings.length == 1024


def test_a_hub_model_is_known_by_its_commit(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    repository, commit = tmp_path / "models--org--tiny", "a" * 40
    shutil.copytree(tiny_model, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    assert plan_of("org/tiny").settings.weights == commit


@pytest.mark.parametrize(("length", "texts"), [(2048, 8), (16384, 1)])
def test_spans_lie_apart_at_the_end_of_full_texts(tiny_model, tmp_path, length, texts):
    (path := tmp_path / "text").write_text(default_text()[:20_000])
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_model)
    prompts = make_prompts(tokenizer, path, length, 4096)
    assert len({tuple(one.tokens) for one in prompts.texts}) == texts
    for tokens, spans in prompts.texts:
        scored = [at for span in spans for at in span[1:]]
        assert len(set(scored)) == len(scored) == 4096 // texts
        assert 0.75 * length <= min(scored) < max(scored) == len(tokens) - 1 == length - 1


def test_records_are_joined_and_a_short_file_is_never_repeated(tiny_model, tmp_path):
    lines = [json.dumps({"prompt": letter * 100}) for letter in "abc"]
    (path := tmp_path / "data.jsonl").write_text("\n".join(lines))
    (text,) = plan_of(tiny_model, text=path).prompts.texts
    assert (len(text.tokens), len(set(text.tokens))) == (256, 3)
    with pytest.raises(InputError, match="has under the 512 tokens that this run needs"):
        plan_of(tiny_model, "512", text=path)


def test_the_default_text_fills_128k_without_repeating_itself():
    text = default_text()
    pieces = [text[at : at + 200] for at in range(0, len(text), 5000)]
    assert len(text) > 5 * 131_072  # Tokenizers take under five of its characters a token.
    assert sum(text.count(one) > 1 for one in pieces) < 0.05 * len(pieces)


def test_a_result_is_found_only_under_its_own_settings(tmp_path, monkeypatch):
    model = save_model(tmp_path / "model", num_hidden_layers=1)
    plan = plan_of(model)
    (tmp_path / runs.FOLDER).mkdir()
    runs.save(run := run_of(plan, Cache.FP8, [0.5, 0.5], []), tmp_path)
    assert runs.load(tmp_path, plan_of(model).settings, Cache.FP8) == run

    others = [plan_of(model, "512"), plan_of(model, tokens=8), plan_of(model, flags=["--seed=1"])]
    with monkeypatch.context() as patch:
        patch.setenv("KVQ_ATTENTION", "joined")
        others.append(plan_of(model))
    with editing(model) as (weights, _):
        weights["model.norm.weight"] += 1
    others.append(plan_of(model))
    assert [runs.load(tmp_path, one.settings, Cache.FP8) for one in others] == [None] * 5

    copy = runs.path_of(tmp_path, others[0].settings, Cache.FP8)
    copy.write_text(run.model_dump_json())
    with pytest.raises(InputError, match="holds another run"):
        runs.load(tmp_path, others[0].settings, Cache.FP8)


def test_the_table_gives_each_figure_with_its_standard_error(tiny_model):
    plan = plan_of(tiny_model)
    a, b, c, d = plan.prompts.codes
    found = [
        run_of(plan, Cache.BF16, [0.5, 0.5], [a, b, c, "0"]),
        run_of(plan, Cache.KVQ4, [0.5, 0.2], [f"{a}7", "", d, "0"]),
        runs.Run(settings=plan.settings, cache=Cache.NVFP4, failure="needs another card"),
    ]
    text = report.markdown(summarise(plan, {one.cache: one for one in found}))
    # The second span's KL is ln(1.25), and the first's is 0.
    assert "| kvq4 |  | 111.57 ± 111.57 | 25.0 ± 25.0 | 50.0 ± 28.9 | 1,000 |" in text
    assert "| bf16 |  |  | 75.0 ± 25.0 |  | 1,000 |" in text
    assert "| Stock nvfp4 | failed |" in text
    assert "**Stock nvfp4:** failed, with `needs another card`" in text
    assert "| Stock FP8 | not run |" in text
