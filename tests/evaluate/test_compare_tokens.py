"""Tokens that are spelt alike or not at all, from servers that name them as the engines do."""

import json
import math
import re

import pytest
import transformers
from fastapi import FastAPI
from tokenizers import Tokenizer, decoders, models

from support.commands import run, succeed

SMALL = ["--prompts=2", "--length=512", "--new-tokens=4", "--rounds=0"]
# As in SentencePiece, "▁a" and "a" decode alike when alone, and a byte is a piece of a character.
PIECES = ["▁a", "a", "▁b", "▁", *(f"<0x{byte:02X}>" for byte in range(256))]
SPACED_A, A, B = 0, 1, 2
LEAD, OTHER_LEAD = PIECES.index("<0xE4>"), PIECES.index("<0xE5>")


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    vocabulary = {piece: at for at, piece in enumerate(PIECES)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    folder = tmp_path_factory.mktemp("tokenizer")
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return transformers.AutoTokenizer.from_pretrained(folder)


@pytest.fixture
def server(serve, tokenizer):
    """It copies a code when asked for one, and else gives `shares` by id at every position."""

    def steps(prompt, count, shares):
        text = tokenizer.decode(prompt)
        if code := re.search(re.escape(text.split("\n")[-1]) + r"(: \d{6})", text):
            return [{token: 0.0} for token in tokenizer(code[1]).input_ids]
        return [{token: math.log(share) for token, share in shares.items()}] * count

    def start(kind, shares):
        app, owner = FastAPI(), kind.split()[0]
        model = {"id": "m", "root": tokenizer.name_or_path, "owned_by": owner}
        app.get("/v1/models")(lambda: {"data": [model]})

        @app.post("/v1/completions")
        def complete(body: dict):
            def name(token):
                if kind == "vllm" and body["return_tokens_as_token_ids"]:
                    return f"token_id:{token}"
                if owner == "vllm":
                    return tokenizer.decode([A, token])[1:].replace("\ufffd", "")
                return tokenizer.decode([token])

            found = steps(body["prompt"], body["max_tokens"], shares)
            chosen = [next(iter(step)) for step in found]
            log_probs = {
                "tokens": list(map(name, chosen)),
                "token_logprobs": [max(step.values()) for step in found],
                "top_logprobs": [{name(one): x for one, x in step.items()} for step in found],
            }
            has_ids = body["return_token_ids"] and "without ids" not in kind
            choice = {"logprobs": log_probs, "token_ids": chosen if has_ids else None}
            return {"choices": [choice], "usage": {"completion_tokens": len(found)}}

        def generate(body: dict):
            count = body["sampling_params"]["max_new_tokens"]
            found = steps(body["input_ids"], count, shares)
            tops = [[(x, token, None) for token, x in step.items()] for step in found]
            lists = {"output_token_logprobs": [top[0] for top in tops], "output_top_logprobs": tops}
            return {"meta_info": {"completion_tokens": len(found), **lists}}

        if kind == "sglang":
            app.post("/generate")(generate)
        return serve(app)

    return start


def compared(*arguments):
    return json.loads(run("compare", *arguments, "--json").stdout)


def recalls(found):
    return [found[side]["recall"]["value"] for side in ("baseline", "candidate")]


@pytest.mark.parametrize("kinds", [("vllm", "vllm"), ("sglang", "sglang"), ("vllm", "sglang")])
@pytest.mark.parametrize("alike", [(SPACED_A, A), (LEAD, OTHER_LEAD), (300, 301)])
def test_tokens_that_are_spelt_alike_are_told_apart_by_id(server, kinds, alike):
    first, second = alike
    baseline = server(kinds[0], {first: 0.8, second: 0.2})
    found = compared(baseline, server(kinds[1], {second: 0.8, first: 0.2}), *SMALL)
    assert found["kl"]["value"] == pytest.approx(0.6 * math.log(4))
    assert (found["agreement"]["value"], recalls(found)) == (0, [1, 1])


def test_a_recording_of_ids_needs_no_tokenizer_later(server, tokenizer, tmp_path, monkeypatch):
    url, first, second = server("vllm", {LEAD: 1}), tmp_path / "first", tmp_path / "second"
    succeed("compare", url, "--record", first, *SMALL)
    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", None)
    for found in (compared(first, url, "--record", second), compared(second, second)):
        assert (found["verdict"], found["tokens"], recalls(found)) == ("close", 6, [1, 1])


@pytest.mark.parametrize("kind", ["sglang behind a gateway", "other without ids"])
@pytest.mark.parametrize(
    ("shares", "rare"),
    [
        ({SPACED_A: 0.9, B: 0.09}, A),
        ({B: 0.5, SPACED_A: 0.4, 9: 0.09}, A),
        ({LEAD: 0.99}, OTHER_LEAD),
    ],
)
def test_a_spelling_that_a_rare_token_overwrites_adds_no_kl(server, kind, shares, rare):
    found = compared(server(kind, shares | {8: 1e-6}), server(kind, shares | {rare: 1e-6}), *SMALL)
    assert found["kl"]["value"] == pytest.approx(0, abs=1e-4)
    assert (found["verdict"], found["tokens"], recalls(found)) == ("close", 6, [1, 1])


def test_a_gateway_still_tells_the_chosen_tokens_apart(server):
    urls = (server("sglang behind a gateway", {token: 1}) for token in (LEAD, OTHER_LEAD))
    found = compared(*urls, *SMALL)
    assert (found["agreement"]["value"], found["verdict"]) == (0, "degraded")


@pytest.mark.parametrize("kind", ["vllm without ids", "other without ids"])
@pytest.mark.parametrize("is_live", [False, True])
def test_a_recording_without_ids_is_matched_by_spelling(server, tmp_path, kind, is_live):
    old, new = tmp_path / "old", tmp_path / "new"
    succeed("compare", server(kind, {B: 0.8, SPACED_A: 0.15, LEAD: 0.05}), "--record", old, *SMALL)
    url = server("vllm" if "vllm" in kind else "sglang", {B: 0.6, SPACED_A: 0.35, LEAD: 0.05})
    succeed("compare", url, "--record", new, *SMALL)
    found = compared(old, url if is_live else new)
    assert found["kl"]["value"] == pytest.approx(
        0.8 * math.log(4 / 3) + 0.15 * math.log(3 / 7), 1e-4
    )
    assert (found["agreement"]["value"], recalls(found)) == (1, [1, 1])


def test_ids_in_version_1_are_spelt_by_a_tokenizer_or_not_scored(server, tokenizer, tmp_path):
    url, file = server("vllm", {B: 1}), tmp_path / "r"
    succeed("compare", url, "--record", file, *SMALL)
    fields = json.loads(file.read_text())
    del fields["spellings"]
    file.write_text(json.dumps(fields | {"format_version": 1}))
    assert compared(file, url)["baseline"]["recall"] is None
    assert "give --tokenizer" in succeed("compare", file, url)
    assert recalls(compared(file, url, "--tokenizer", tokenizer.name_or_path)) == [1, 1]
