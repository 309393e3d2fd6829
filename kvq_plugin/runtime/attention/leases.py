"""Gives the rows of the recent window to running requests, for as long as there are rows."""

from collections.abc import Callable, Hashable, Sequence
from itertools import count
from typing import Any

import torch

_NO_LEASE = (-1, 0)
_LAST_TICKET = 2**31 - 1


class Leases:
    """All layers use the same row for a request. One that has none asks again at each step."""

    def __init__(self, rows: int, most_sequences: int, device: torch.device) -> None:
        # For each sequence of the batch, its row and ticket. Captured graphs hold the address.
        self.table = torch.tensor([_NO_LEASE] * most_sequences, dtype=torch.int32, device=device)
        self.request_steps = self.steps_with_window = 0
        self._free = list(reversed(range(rows)))
        self._leases: dict[Hashable, tuple[int, int]] = {}
        self._tickets = count()
        self._listed: list[Hashable] | None = None  # the batch that the table describes
        self._filled = 0
        self.holders: list[int] = []  # the sequences of that batch that have a row

    def release(self, request: Hashable) -> None:
        """When a request ends or is preempted, and before one starts: ids can come back."""
        if lease := self._leases.pop(request, None):
            self._free.append(lease[0])
            self._listed = None

    def assign(
        self, requests: Sequence[Hashable], has_ended: Callable[[Any], bool] | None = None
    ) -> None:
        """Before each step, with its requests in the batch's order. None is never given a row.

        `has_ended` is for an engine that does not say when to `release` a request.
        """
        if (batch := list(requests)) != self._listed:
            for request in list(filter(has_ended, self._leases)) if has_ended else ():
                self.release(request)
            leases = [self._lease(request) for request in batch]
            self._listed = batch
            self.holders = [at for at, lease in enumerate(leases) if lease is not _NO_LEASE]
            # A padded sequence must hold no earlier lease, or its skipped write would empty a row.
            leases += [_NO_LEASE] * (self._filled - len(batch))
            self._filled = len(batch)
            # Fresh pinned memory each time, since an earlier step may not have read its own yet.
            host = torch.tensor(
                leases, dtype=torch.int32, device="cpu", pin_memory=self.table.is_cuda
            )
            self.table[: len(leases)].copy_(host.view(-1, 2), non_blocking=True)
        self.request_steps += len(batch)
        self.steps_with_window += len(self.holders)

    def _lease(self, request: Hashable) -> tuple[int, int]:
        if self._free and request is not None and request not in self._leases:
            self._leases[request] = (self._free.pop(), next(self._tickets) % _LAST_TICKET + 1)
        return self._leases.get(request, _NO_LEASE)
