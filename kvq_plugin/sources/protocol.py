"""The interface that calibration needs: run a model, and intercept each layer's Q, K and V."""

from collections.abc import Callable, Mapping, Sized
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from kvq_plugin.errors import InputError
from kvq_plugin.profile.identity import ModelIdentity

T = TypeVar("T")


@dataclass(frozen=True)
class Attend:
    """A layer's original attention function, and its properties."""

    function: Callable[[Tensor, Tensor, Tensor], Tensor]
    scaling: float | None
    window: int | None
    ignores_a_common_shift: bool  # False with a soft cap or sinks: a logit offset then matters
    shares_with: int | None = None  # the earlier layer whose K and V this one reuses
    may_be_shaped: bool = True
    is_latent: bool = False  # MLA: K is the cached row, V its latent, and Q is absorbed.
    # (q, k, v, k_recent, v_recent, n): each query reads its last n tokens from k_recent and
    # v_recent, and earlier ones from k and v. None if the source does not support that.
    with_recent: Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, int], Tensor] | None = None

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """From [1, heads, tokens, head_size] to [1, tokens, heads, head_size].

        Q and K are after RoPE, and K and V are not repeated for grouped queries.
        """
        return self.function(q, k, v)


# A hook that replaces attention: (layer index, q, k, v, original attention) -> output.
Tap = Callable[[int, Tensor, Tensor, Tensor, Attend], Tensor]


def unchanged(_: int, q: Tensor, k: Tensor, v: Tensor, attend: Attend) -> Tensor:
    return attend(q, k, v)


class Ranks:
    """The processes that run one model together, each with its own layers and heads.

    The methods are collectives, which every rank must call. This base class is a single rank.
    """

    def gather(self, value: T) -> list[T]:
        """Every rank's value."""
        return [value]

    def copies(self, layer: int, tensor: Tensor) -> Tensor:
        """The tensors of all ranks that hold this one's KV heads, stacked.

        Copies of a KV head serve different query heads.
        """
        return tensor[None]

    def first_head(self, layer: int) -> int:
        return 0


class Source(Protocol):
    @property
    def identity(self) -> ModelIdentity: ...

    @property
    def config(self) -> Mapping[str, Any]:
        """As in the model's config.json."""

    @property
    def context(self) -> int | None:
        """The model's maximum context length, if its config gives one."""

    @property
    def longest_run(self) -> int | None:
        """The most tokens that `run` takes, if that is less than the context length."""

    @property
    def ranks(self) -> Ranks: ...

    @property
    def dtype(self) -> torch.dtype: ...

    @property
    def tokenizer(self) -> Any: ...

    def run(self, tap: Tap, tokens: list[int], positions: Tensor | None = None) -> object:
        """Run `tokens` with `tap` as every layer's attention. Rows of `positions` make a batch."""


def require_attention(source: Source, tapped_layers: Sized) -> None:
    if not any(source.ranks.gather(len(tapped_layers))):
        raise InputError(
            f"{source.identity.name} has no layer that uses transformers' attention interface"
        )
