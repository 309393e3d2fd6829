"""Generates with the FP8 cache, while an unquantised cache follows the same tokens."""

import inspect
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch.nn.functional import kl_div

from kvq_plugin.demo.paged_cache import PagedFp8Layer
from kvq_plugin.errors import InputError
from kvq_plugin.ops import kernels


@dataclass(frozen=True)
class Comparison:
    text: str
    tokens: int
    same_tokens: int
    mean_kl: float
    fp8_bytes: int  # a token, over all layers
    unquantised_bytes: int


def load_model(name: str) -> tuple[Any, Any]:
    has_gpu = (
        torch.cuda.is_available() and torch.cuda.get_device_capability() >= kernels.MIN_CAPABILITY
    )
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    return model.to("cuda" if has_gpu else "cpu"), transformers.AutoTokenizer.from_pretrained(name)


@torch.inference_mode()
def compare_caches(model: Any, tokenizer: Any, prompt: str, max_tokens: int) -> Comparison:
    inputs = tokenizer.apply_chat_template(
        [{"role": "user", "content": prompt}], add_generation_prompt=True, return_tensors="pt"
    ).input_ids.to(model.device)
    length, context = inputs.shape[1] + max_tokens, model.config.max_position_embeddings
    if length > context:
        raise InputError(f"the prompt and reply take {length} tokens; the model holds {context}")
    layers = [PagedFp8Layer(length) for _ in range(model.config.num_hidden_layers)]
    fp8_cache = transformers.Cache(layers=list(layers))
    plain_cache: Any = transformers.DynamicCache()

    tokens: list[int] = []
    same_tokens, total_kl = 0, 0.0
    while len(tokens) < max_tokens and tokenizer.eos_token_id not in tokens:
        fp8, plain = (_next_log_probs(model, inputs, cache) for cache in (fp8_cache, plain_cache))
        tokens.append(int(fp8.argmax()))
        same_tokens += tokens[-1] == int(plain.argmax())
        total_kl += float(kl_div(fp8, plain, log_target=True, reduction="sum"))
        inputs = inputs.new_tensor([tokens[-1:]])

    plain_bytes = sum(layer.keys.nbytes + layer.values.nbytes for layer in plain_cache.layers)
    return Comparison(
        text=tokenizer.decode(tokens, skip_special_tokens=True),
        tokens=len(tokens),
        same_tokens=same_tokens,
        mean_kl=total_kl / len(tokens),
        fp8_bytes=sum(layer.bytes_per_token() for layer in layers),
        unquantised_bytes=plain_bytes // plain_cache.get_seq_length(),
    )


def _next_log_probs(model: Any, inputs: torch.Tensor, cache: Any) -> torch.Tensor:
    # transformers renamed this argument.
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    logits: torch.Tensor = model(inputs, logits_to_keep=1, **{name: cache}).logits
    return logits[0, 0].float().log_softmax(0)
