"""What a fit needs of a model: to run it, and to see each layer's Q, K and V on the way."""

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
    """A layer's own attention, and what its arguments say about it."""

    function: Callable[[Tensor, Tensor, Tensor], Tensor]
    scaling: float | None
    window: int | None
    ignores_a_common_shift: bool  # of a query's logits; a cap or a sink does not
    shares_with: int | None = None  # the earlier layer whose K and V these are
    may_be_shaped: bool = True
    # Given Q, K and V, other K and V, and a count: each query reads that many of its last tokens
    # from the others. None where the source cannot do that.
    with_recent: Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, int], Tensor] | None = None

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """From [1, heads, tokens, head_size] to [1, tokens, heads, head_size].

        Q and K are after RoPE, and K and V are not repeated for grouped queries.
        """
        return self.function(q, k, v)


# Given a layer's index, its Q, K and V and its own attention, returns the attention's output.
Tap = Callable[[int, Tensor, Tensor, Tensor, Attend], Tensor]


def unchanged(_: int, q: Tensor, k: Tensor, v: Tensor, attend: Attend) -> Tensor:
    return attend(q, k, v)


class Ranks:
    """The processes that run one model together, each with its own layers and heads.

    All of them run the same fit, and call these methods at the same points. This one is alone.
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
        """The most tokens that the model holds, if it says."""

    @property
    def longest_run(self) -> int | None:
        """The most tokens that `run` takes, where that is fewer."""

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
