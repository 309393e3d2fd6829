"""How the order of Q's and K's channels in an engine relates to the order that was fitted.

Attention is the same under any order that Q and K share, so engines are free to choose one. A
shaping's tables are not. RoPE shows the order: it turns channel i with i + head_size / 2
("halves"), or 2i with 2i + 1 ("adjacent").
"""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from kvq_plugin.errors import InputError

Pairs = Literal["halves", "adjacent"]

# Text models with adjacent pairs in transformers, for profiles that do not record their pairs.
_ADJACENT_IN_TRANSFORMERS = (
    "codegen",
    "cohere",
    "cohere2",
    "cohere2_moe",
    "ergo",
    "ernie4_5",
    "ernie4_5_moe",
    "ernie4_5_vl_moe",
    "glm",
    "glm4",
    "glm4v",
    "glm_ocr",
    "gptj",
    "helium",
    "llama4",
)
_ALWAYS_CONVERTED = ("llama4",)  # by both engines' own implementations


@dataclass(frozen=True)
class EngineChannels:
    """What an engine's layer shows of its order.

    `origin` is "transformers" where the engine runs that library's code, "converted" where its
    weights are known to be those of transformers with whole heads reordered for the other pairs,
    "custom" where they are known to be reordered in another way, and otherwise "checkpoint".
    """

    pairs: Pairs | None = None  # None where no rotary module was found
    origin: Literal["transformers", "converted", "custom", "checkpoint"] = "checkpoint"


@dataclass(frozen=True)
class ChannelOrder:
    order: Tensor | None = None  # the engine's channel i is the fitted channel order[i]
    note: str | None = None


def conversion(engine: EngineChannels, head_size: int) -> Tensor:
    """The engine's channel i is transformers' channel `result[i]`, as far as that is known."""
    channels = torch.arange(head_size)
    if engine.origin != "converted":
        return channels
    to_halves = channels.view(-1, 2).t().flatten()
    return to_halves if engine.pairs == "halves" else to_halves.argsort()


def channel_order(
    engine: EngineChannels,
    head_size: int,
    *,
    fitted_pairs: Pairs | None,
    has_rope: bool,
    model_type: str | None,
    is_own_fit: bool = False,
) -> ChannelOrder:
    """Raises InputError where the two orders differ in a way that is not known.

    `is_own_fit` says that this engine ran the model for the fit.
    """
    family = (model_type or "").removesuffix("_text")
    fitted = fitted_pairs or ("adjacent" if family in _ADJACENT_IN_TRANSFORMERS else "halves")
    if engine.origin == "transformers":
        return ChannelOrder()
    if engine.origin == "converted" and engine.pairs != fitted:
        return ChannelOrder(
            conversion(engine, head_size),
            f"the tables are permuted to the engine's channel order, whose RoPE pairs are "
            f"{engine.pairs} where the fitted ones are {fitted}",
        )
    if is_own_fit and engine.origin != "converted" and engine.pairs in (None, fitted_pairs):
        return ChannelOrder()
    if engine.pairs not in (None, fitted):
        raise InputError(
            f"the engine's RoPE pairs are {engine.pairs} and the fitted ones are {fitted}, so its "
            "channels are in an order that kvq does not know; serve the checkpoint that was "
            "calibrated, with --model-impl transformers if need be"
        )
    if engine.origin != "checkpoint" or (engine.pairs is None and family in _ALWAYS_CONVERTED):
        raise InputError(
            "the engine reorders Q's and K's channels in a way that kvq does not know; "
            "try --model-impl transformers"
        )
    if engine.pairs is None and has_rope:
        return ChannelOrder(note="no rotary module was found to confirm the channel order")
    return ChannelOrder()
