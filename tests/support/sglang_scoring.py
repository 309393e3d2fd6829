"""Compares an SGLang server's log-probabilities with those of the same model in transformers."""

import json

import torch

from kvq_plugin.evaluate.fp8_attention import Fp8Attention, Reading
from kvq_plugin.sources.huggingface.model import load_model
from kvq_plugin.sources.text import VERIFICATION_TEXT

TOKENS = list(VERIFICATION_TEXT.read_bytes()[:400])
PREFIX, SCORED, NEW = 250, 100, 8


def _score(server, tokens, key):
    body = {
        "input_ids": tokens,
        "sampling_params": {"temperature": 0, "max_new_tokens": NEW, "ignore_eos": True},
        "return_logprob": True,
        "logprob_start_len": len(tokens) - SCORED - 1,
    }
    status, reply = server.request("/generate", body, key=key)
    assert status == 200, reply
    return json.loads(reply)["meta_info"]


def score_after_a_cached_prefix(server, key=None):
    """The last prompt tokens' and the new tokens' log-probabilities, those tokens, and the hits."""
    _score(server, TOKENS[:PREFIX], key)
    found = _score(server, TOKENS, key)
    assert found["cached_tokens"] >= PREFIX
    entries = found["input_token_logprobs"][1:] + found["output_token_logprobs"]
    log_probs, scored, _ = zip(*entries, strict=True)
    return torch.tensor(log_probs), list(scored), found["cached_tokens"]


@torch.no_grad()
def simulate(model, scored, *, stock_fp8=False):
    loaded = load_model(str(model))
    fp8 = Fp8Attention(None, Reading(fp8_query=False))
    with loaded.tapped(fp8 if stock_fp8 else lambda _, q, k, v, attend: attend(q, k, v)):
        logits = loaded.network(loaded.inputs(TOKENS + scored[-NEW:]), use_cache=False).logits
    return (
        logits[0, -len(scored) - 1 : -1].float().log_softmax(-1)[range(len(scored)), scored].cpu()
    )
