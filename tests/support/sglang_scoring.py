"""Scores the tokens that an SGLang server decodes against the same model in transformers."""

import json
from dataclasses import dataclass

import torch

from kvq_plugin.evaluate.fp8_attention import Fp8Attention, Reading
from kvq_plugin.sources.huggingface.model import load_model
from kvq_plugin.sources.text import VERIFICATION_TEXT
from support.scoring import kl_from

TOKENS = list(VERIFICATION_TEXT.read_bytes()[:400])
PREFIX, NEW, TOP = 250, 32, 20


@dataclass
class Reply:
    tokens: list  # the prompt's, and the new ones
    # Of each new token but the first, which is not decoded.
    top_tokens: torch.Tensor
    top_log_probs: torch.Tensor
    details: dict


def decode(server, prompts, *, key=None, new=NEW, **options):
    """Greedily, with all prompts in flight at once. Every call uses the same request ids."""
    body = {
        "input_ids": prompts,
        "rid": [f"request-{index}" for index in range(len(prompts))],
        "sampling_params": {"temperature": 0, "max_new_tokens": new, "ignore_eos": True},
        "return_logprob": True,
        "top_logprobs_num": TOP,
    }
    status, replies = server.request("/generate", body | options, key=key)
    assert status == 200, replies
    found = [reply["meta_info"] for reply in json.loads(replies)]
    return [_reply(*pair) for pair in zip(prompts, found, strict=True)]


def _reply(prompt, details):
    top = torch.tensor([[one[:2] for one in row] for row in details["output_top_logprobs"][1:]])
    new = [entry[1] for entry in details["output_token_logprobs"]]
    return Reply(prompt + new, top[..., 1].long(), top[..., 0], details)


def decode_after_a_cached_prefix(server, key=None):
    decode(server, [TOKENS[:PREFIX]], key=key, new=2)
    (reply,) = decode(server, [TOKENS], key=key)
    assert reply.details["cached_tokens"] >= PREFIX
    return reply


@torch.no_grad()
def simulate(model, replies, *, stock_fp8=False):
    """All log-probabilities of the decoded positions."""
    loaded = load_model(str(model), dtype="float32")
    fp8, found = Fp8Attention(None, Reading(fp8_query=False)), []
    with loaded.tapped(fp8 if stock_fp8 else lambda _, q, k, v, attend: attend(q, k, v)):
        for reply in replies:
            # Given a count, Gemma 4 drops the other queries, and with them its causal mask.
            decoded = torch.arange(-len(reply.top_tokens), 0)
            inputs = loaded.inputs(reply.tokens[:-1])
            logits = loaded.network(inputs, use_cache=False, logits_to_keep=decoded).logits
            found.append(logits[0].float().log_softmax(-1).cpu())
    return torch.cat(found)


def errors_of(model, *replies):
    """In nats a log-probability: the server's, and what stock FP8's would be on the same tokens."""
    top = torch.cat([reply.top_tokens for reply in replies])
    served = torch.cat([reply.top_log_probs for reply in replies])
    exact, stock = (simulate(model, replies, stock_fp8=one).gather(1, top) for one in (False, True))
    return [float((one - exact).abs().mean()) for one in (served, stock)]


def kl_of(model, replies):
    fields = ("top_tokens", "top_log_probs")
    run = {name: torch.cat([getattr(reply, name) for reply in replies]) for name in fields}
    return kl_from(simulate(model, replies), run)


def reuse_rows(server, text, length, key=None):
    """Replies whose windows lie in rows that held other tokens at the same positions."""
    starts = [index * length for index in range(12)]
    prompts = [
        text[start : start + length // 2 + 9 * (index % 6)] for index, start in enumerate(starts)
    ]
    first = decode(server, prompts[:6], key=key)
    others = decode(server, prompts[6:], key=key)
    # Each of these hits a prefix that ends where the last tenant's window did.
    again = decode(server, [reply.tokens[:-3] for reply in first], key=key)
    assert all(reply.details["cached_tokens"] for reply in again)
    return [*first, *others, *again]


def regret_in_mixed_batches(server, model, text, length, key=None):
    """How much likelier the exact model finds its own choice than the server's, in nats a token.

    SGLang mixes decodes into a prefill only where no request asks for log-probabilities.
    """
    prompts = [text[index * length : index * length + length - 7 * index] for index in range(8)]
    sampling = {"temperature": 0, "max_new_tokens": 8, "ignore_eos": True}
    body = {"input_ids": prompts, "sampling_params": sampling}
    status, answers = server.request("/generate", body, key=key)
    assert status == 200, answers
    chosen = [answer["output_ids"] for answer in json.loads(answers)]
    replies = [
        Reply(prompt + new, torch.tensor(new)[:, None], None, {})
        for prompt, new in zip(prompts, chosen, strict=True)
    ]
    exact = simulate(model, replies)
    served = exact.gather(1, torch.tensor(chosen).view(-1, 1))
    return float((exact.amax(1, keepdim=True) - served).mean())


def kl_along(model, servers, tokens, stride):
    """Each prompt is a longer part of the text, so all but its last tokens are a cached prefix."""
    prompts = [tokens[:end] for end in range(stride, len(tokens) + 1, stride)]
    return {
        name: kl_of(model, [reply for one in prompts for reply in decode(server, [one])])
        for name, server in servers.items()
    }
