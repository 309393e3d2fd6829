"""How far an engine's log-probabilities are from those of the same model in transformers.

KVQ_TEST_BASE_MODEL names a local copy of SmolLM2-135M.
"""

import os
from pydoc_data.topics import topics

import torch
import transformers

BASE_MODEL = os.environ.get("KVQ_TEST_BASE_MODEL", "HuggingFaceTB/SmolLM2-135M")
TEXT = "\n".join(topics.values())[:100_000]


def tokens_of(model, text, count):
    return transformers.AutoTokenizer.from_pretrained(model)(text).input_ids[:count]


@torch.inference_mode()
def exact_log_probs(model, tokens, attention=None):
    is_multimodal = hasattr(transformers.AutoConfig.from_pretrained(model), "vision_config")
    auto = "AutoModelForImageTextToText" if is_multimodal else "AutoModelForCausalLM"
    network = getattr(transformers, auto).from_pretrained(
        model, dtype=torch.float32, attn_implementation=attention, use_kernels=False
    )
    return (
        network.cuda()(torch.tensor([tokens], device="cuda")).logits[0, :-1].log_softmax(-1).cpu()
    )


def kl_from(exact, run):
    """Over the run's top tokens, and all the others as one."""
    sides = (exact.gather(1, run["top_tokens"]), run["top_log_probs"])
    p, q = (
        torch.cat([x, (1 - x.sum(1, keepdim=True)).clamp_min(1e-6)], dim=1)
        for x in (one.double().exp() for one in sides)
    )
    return float((p * (p / q).log()).sum(1).mean())
