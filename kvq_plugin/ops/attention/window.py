"""The recent window: one layer's copy of each request's last tokens, unrounded.

Every token is in the paged cache too, so where the window has no entry, the cache is read.

A request leases a row of the ring, and position p lies at entry `p % tokens`. The row records its
lease's ticket and the range of positions that it holds. Each write checks both, on the device, and
keeps older entries only if they are this request's and lead up to the new ones. So nothing has to
clear a row: a new ticket, a gap or a rewind is enough to make its entries invalid.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor

from kvq_plugin.ops.attention import checks, reference
from kvq_plugin.ops.registry import define_op

DEFAULT_TOKENS, MAX_TOKENS = 32, 1024

define_op(
    "write_recent(Tensor key, Tensor value, Tensor slots, int skip_slot, Tensor k_scale, "
    "Tensor v_scale, Tensor query_starts, Tensor seq_lens, int query_tokens, Tensor leases, "
    "Tensor(a!) recent, Tensor(b!) contents, Tensor(c!) recent_spans) -> ()",
    check=checks.check_write_recent,
    reference=reference.write_recent,
)


@dataclass(frozen=True)
class RecentWindow:
    # [rows, heads, tokens, low or high byte, K or V, head_size], of fp16 values over their scale
    ring: Tensor
    contents: Tensor  # [rows, ticket or start or end]; no lease has ticket 0

    @classmethod
    def for_layers(
        cls,
        rows: int,
        tokens: int,
        shapes: Sequence[tuple[int, int]],
        device: torch.device | str,
        pool: AbstractContextManager[object] | None = None,
    ) -> list["RecentWindow"]:
        """For layers of these heads and head sizes. All rings are allocated in `pool`."""
        sizes = [rows * cls.bytes_per_row(tokens, *shape) for shape in shapes]
        with pool or nullcontext():
            memory = torch.empty(sum(sizes), dtype=torch.uint8, device=device)
        contents = torch.zeros(len(shapes), rows, 3, dtype=torch.int32, device=device)
        return [
            cls(ring.view(rows, heads, tokens, 2, 2, head_size), own)
            for ring, own, (heads, head_size) in zip(
                memory.split(sizes), contents, shapes, strict=True
            )
        ]

    @staticmethod
    def bytes_per_row(tokens: int, heads: int, head_size: int) -> int:
        return tokens * heads * 2 * head_size * torch.float16.itemsize
