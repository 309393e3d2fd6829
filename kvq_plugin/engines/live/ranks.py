"""An engine's ranks, through the process groups that it has on the CPU."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

from kvq_plugin.errors import InputError
from kvq_plugin.runtime.sharding import HeadShard
from kvq_plugin.sources.protocol import Ranks

T = TypeVar("T")


class OtherRankFailed(InputError):
    """Its message is that rank's."""


class EngineRanks(Ranks):
    """Each exchange starts in the tensor group, so a failed rank knows where the others wait."""

    def __init__(self, world: Any, tensor: Any, heads: Mapping[int, HeadShard]) -> None:
        """`world` and `tensor` are the engine's groups: all ranks, and those that split heads."""
        self._world, self._tensor, self._heads = world, tensor, heads

    def gather(self, value: T) -> list[T]:
        self._among_tensor_ranks(None)
        return _unless_failed(gather(self._world, value))

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """An error on one rank is raised on the others too, at their next exchange."""
        try:
            yield
        except OtherRankFailed:
            raise
        except Exception as error:
            cause = str(error) if isinstance(error, InputError) else f"a rank raised {error!r}"
            for group in (self._tensor, self._world):
                gather(group, OtherRankFailed(cause))
            raise
        self.gather(None)

    def copies(self, layer: int, tensor: Tensor) -> Tensor:
        heads = self._heads[layer]
        if heads.count * self._tensor.world_size == heads.total:
            return tensor[None]
        parts = self._among_tensor_ranks((heads.first, tensor.cpu()))
        return torch.stack([part for first, part in parts if first == heads.first]).to(tensor)

    def first_head(self, layer: int) -> int:
        return self._heads[layer].first

    def on_first(self, action: Callable[[], T]) -> T:
        """Only the first rank acts, so only its machine needs the files. All get the outcome."""
        outcome: list[Any] = [None]
        if self._world.rank_in_group == 0:
            try:
                outcome = [action()]
            except InputError as error:
                outcome = [error]
            except OSError as error:  # The others would wait for ever.
                outcome = [InputError(str(error))]
        if self._world.world_size > 1:
            group = self._world.cpu_group
            distributed.broadcast_object_list(outcome, self._world.ranks[0], group)
        if isinstance(outcome[0], InputError):
            raise outcome[0]
        result: T = outcome[0]
        return result

    def _among_tensor_ranks(self, value: T) -> list[T]:
        try:
            return _unless_failed(gather(self._tensor, value))
        except OtherRankFailed as failure:
            gather(self._world, failure)
            raise


def _unless_failed(values: list[T]) -> list[T]:
    for value in values:
        if isinstance(value, OtherRankFailed):
            raise value
    return values


def gather(group: Any, value: T) -> list[T]:
    values = [value] * group.world_size
    if group.world_size > 1:
        distributed.all_gather_object(values, value, group.cpu_group)
    return values
