"""Greedy generation, with an attention hook in place of the model's own cache."""

import torch

from kvq_plugin.errors import InputError
from kvq_plugin.sources.huggingface.model import LoadedModel
from kvq_plugin.sources.protocol import Tap


def chat_tokens(model: LoadedModel, prompt: str, max_tokens: int) -> list[int]:
    messages = [{"role": "user", "content": prompt}]
    tokens = model.tokenizer.apply_chat_template(messages, add_generation_prompt=True).input_ids
    if model.context and (length := len(tokens) + max_tokens) > model.context:
        raise InputError(
            f"the prompt and reply take {length} tokens; the model holds {model.context}"
        )
    return list(tokens)


@torch.inference_mode()
def reply(model: LoadedModel, cache: Tap, prompt: list[int], max_tokens: int) -> str:
    tokens: list[int] = []
    with model.tapped(cache):
        while len(tokens) < max_tokens and model.tokenizer.eos_token_id not in tokens:
            inputs = model.inputs(tokens[-1:] or prompt)
            positions = torch.arange(len(prompt) + len(tokens))[None, -inputs.shape[1] :].to(inputs)
            # Without a mask, a step attends to every key that the cache hands it.
            logits = model.network(
                inputs, position_ids=positions, use_cache=False, logits_to_keep=1
            ).logits
            tokens.append(int(logits.argmax()))
    return str(model.tokenizer.decode(tokens, skip_special_tokens=True))
