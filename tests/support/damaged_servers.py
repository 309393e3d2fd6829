"""How `kvq compare`'s KL follows the true one, for a model that is damaged in known ways.

For docs/reference/figures.md: PYTHONPATH=tests python -m support.damaged_servers
"""

import copy
import json
import tempfile
from collections import defaultdict
from functools import partial
from pathlib import Path
from statistics import fmean

import torch
import transformers
from fastapi import FastAPI

from kvq_plugin.evaluate.compare import recording, tokens, workload
from kvq_plugin.evaluate.compare.recording import TOP_TOKENS, Position, Recording, Workload
from kvq_plugin.sources.text import VERIFICATION_TEXT
from support.commands import run
from support.web import served

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@torch.no_grad()
def simulate(model, cases):
    """By kind and level of damage: each case's reply, and its true KL over every decoded token."""
    torch.manual_seed(0)
    noisy_models = {level: _with_noisy_weights(model, level) for level in (0.02, 0.08, 0.2)}
    found = defaultdict(list)
    for index, case in enumerate(cases):
        exact = None
        for kind, level, logits in _damaged_logits(model, noisy_models, case, index):
            log_probs = logits.log_softmax(-1)
            exact = log_probs if exact is None else exact
            kl = (exact.exp() * (exact - log_probs)).sum(-1)[1:].mean()
            found[kind, level].append((_reply(log_probs, exact), float(kl)))
    return found


def measure(simulated, cases):
    """By kind and level: the true KL, and the command's JSON for a server of those replies."""
    work = Workload(cases=cases, length=1, new_tokens=2, concurrency=1, rounds=0)
    replies = [reply for reply, _ in simulated["none", 0]]
    with tempfile.TemporaryDirectory() as folder:
        baseline = Recording(url="", model="", setup=None, workload=work, replies=replies)
        file = recording.save(baseline, Path(folder) / "baseline.json")
        for damage, results in simulated.items():
            with served(_server(cases, [reply for reply, _ in results])) as url:
                found = json.loads(run("compare", file, url, "--json").stdout)
            yield damage, fmean(kl for _, kl in results), found


def _damaged_logits(model, noisy_models, case, index):
    """After the baseline's own tokens, which a greedy server shares until it first differs."""
    prompt = torch.tensor([case.prompt])
    output = model(prompt, logits_to_keep=1)
    prefilled, steps = copy.deepcopy(output.cache), [output.logits[0, -1]]
    for _ in range(case.new_tokens - 1):
        output = model(steps[-1].argmax().view(1, 1), cache=output.cache)
        steps.append(output.logits[0, -1])
    exact, place = torch.stack(steps), torch.arange(case.new_tokens)[:, None]
    fed, is_late = exact.argmax(-1)[None, :-1], place > case.new_tokens // 2

    def with_cache(change):
        cache = copy.deepcopy(prefilled)
        for layer in cache.layers:
            layer.keys, layer.values = change(layer.keys), change(layer.values)
        return torch.cat([exact[:1], model(fed, cache=cache).logits[0]])

    yield "none", 0, exact
    yield "FP8 cache", 0, with_cache(lambda x: x.to(torch.float8_e4m3fn).float())
    for level in (0.1, 0.2, 0.35, 0.6):
        noisy = with_cache(partial(_noisy, level=level))
        yield "noisy cache", level, noisy
        yield "noisy cache, second half of each reply", level, torch.where(is_late, noisy, exact)
    for level in (1, 3):
        noisy = exact if index % 12 else with_cache(partial(_noisy, level=level))
        yield "noisy cache, every twelfth prompt", level, noisy
    for level, other in noisy_models.items():
        logits = other(torch.cat([prompt, fed], 1), logits_to_keep=case.new_tokens).logits[0]
        yield "noisy weights", level, logits
    for level in (0.1, 0.3, 0.6, 1, 1.5, 2, 3):
        noisy = exact + level * torch.randn_like(exact)
        yield "noisy logits", level, noisy
        yield "noisy logits, second half of each reply", level, torch.where(is_late, noisy, exact)
        yield "noisy logits, every fourth prompt", level, exact if index % 4 else noisy
    for level in (1.1, 1.3, 1.6, 2):
        yield "hotter", level, exact / level
    for level in (1.1, 1.4, 2, 3):
        yield "colder", level, exact * level
    garbage = torch.where(place > 0, exact[:, torch.randperm(exact.shape[1])], exact)
    for level in (0.04, 0.25, 1):
        is_last = place >= case.new_tokens * (1 - level)
        yield "garbage, last share of each reply", level, torch.where(is_last, garbage, exact)
        yield "garbage, share of the prompts", level, exact if index % round(1 / level) else garbage


def _noisy(x, level):
    return x * (1 + level * torch.randn_like(x))


def _with_noisy_weights(model, level):
    noisy = copy.deepcopy(model)
    for weight in noisy.model.layers.parameters():
        if weight.ndim == 2:
            weight += level * weight.std() * torch.randn_like(weight)
    return noisy


def _reply(log_probs, exact):
    """After its first other token it repeats that one, and so tells nothing of the rest."""
    reply = []
    for top, right in zip(log_probs, exact.argmax(-1), strict=True):
        values, ids = top.topk(TOP_TOKENS)
        listed = list(zip(map(tokens.name_of, ids.tolist()), values.tolist(), strict=True))
        reply.append(Position(token=listed[0][0], log_probs=listed))
        if ids[0] != right:
            break
    return reply + reply[-1:] * (len(exact) - len(reply))


def _server(cases, replies):
    app = FastAPI()
    app.get("/v1/models")(lambda: {"data": [{"id": "damaged"}]})

    @app.post("/v1/completions")
    def complete(body: dict):
        reply = replies[[case.prompt for case in cases].index(body["prompt"])]
        tops = [dict(position.log_probs) for position in reply]
        log_probs = {"tokens": [position.token for position in reply], "top_logprobs": tops}
        return {"choices": [{"logprobs": log_probs}], "usage": {"completion_tokens": len(reply)}}

    return app


if __name__ == "__main__":
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    network = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    prompts = workload.text_cases(VERIFICATION_TEXT, tokenizer, count=48, length=256, new_tokens=64)
    for (name, strength), true_kl, result in measure(simulate(network, prompts), prompts):
        print(name, strength, f"{true_kl:.4f}", result["kl"], result["verdict"], sep=" | ")
