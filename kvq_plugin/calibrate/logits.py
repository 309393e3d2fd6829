"""Gets a long sequence's logits a few positions at a time.

What a model does around its output layer (scaling, capping) differs from model to model. So the
model itself is run, on one token, with the output layer's input swapped for the wanted positions.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from kvq_plugin.calibrate.model import LoadedModel


def final_states(model: LoadedModel, tokens: list[int]) -> Tensor:
    """The output layer's input, [1, tokens, hidden]."""
    captured = []

    def keep_one(states: Tensor) -> Tensor:
        captured.append(states)
        return states[:, -1:]

    _run(model, tokens, keep_one)
    return captured[0]


def log_probs(model: LoadedModel, states: Tensor) -> Tensor:
    """[positions, vocabulary], for a slice of `final_states`."""
    return _run(model, [0], lambda _: states)[0].float().log_softmax(-1)


def _run(model: LoadedModel, tokens: list[int], swap: Callable[[Tensor], Tensor]) -> Tensor:
    def before_output_layer(_: Any, arguments: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return swap(arguments[0]), *arguments[1:]

    with model.network.get_output_embeddings().register_forward_pre_hook(before_output_layer):
        logits: Tensor = model.network(model.inputs(tokens), use_cache=False).logits
    return logits
