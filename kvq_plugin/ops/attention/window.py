"""The recent window: one layer's copy of each request's last tokens, at twice the cache's bits.

Every token is in the paged cache too, so where the window has no entry, the cache is read.

A request leases a row of the ring, and position p lies at entry `p % tokens`. The row records its
lease's ticket and the range of positions that it holds. Each write checks both, on the device, and
keeps older entries only if they are this request's and lead up to the new ones. So nothing has to
clear a row: a new ticket, a gap, a rewind or a skipped write makes its entries invalid.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor

from kvq_plugin.formats.kvq4 import STEP_DTYPE
from kvq_plugin.ops.attention import checks, reference
from kvq_plugin.ops.registry import define_op

DEFAULT_TOKENS, MAX_TOKENS = 32, 1024

define_op(
    "write_recent(Tensor key, Tensor value, Tensor key_cache, Tensor value_cache, "
    "Tensor block_table, Tensor k_scale, Tensor v_scale, Tensor slots, int skip_slot, "
    "Tensor query_starts, Tensor seq_lens, int query_tokens, Tensor leases, Tensor(a!) recent, "
    "Tensor(b!) contents, Tensor(c!) recent_spans, Tensor? steps=None, "
    "Tensor(d!)? recent_steps=None, Tensor? has_feedback=None) -> ()",
    check=checks.check_write_recent,
    reference=reference.write_recent,
)


@dataclass(frozen=True)
class RecentWindow:
    # [rows, heads, tokens, low or high part, K or V, bytes], of values over their scale. The parts
    # are the bytes of fp16 beside an FP8 cache, and the nibbles of 8-bit levels beside kvq4.
    ring: Tensor
    contents: Tensor  # [rows, ticket or start or end]; no lease has ticket 0
    steps: Tensor | None = None  # beside kvq4: [rows, heads, tokens, K or V]

    @classmethod
    def for_layers(
        cls,
        rows: int,
        tokens: int,
        shapes: Sequence[tuple[int, int]],
        device: torch.device | str,
        pool: AbstractContextManager[object] | None = None,
        *,
        has_steps: bool = False,
    ) -> list["RecentWindow"]:
        """For layers of these heads and head sizes. All rings are allocated in `pool`."""
        entries = [rows * tokens * heads for heads, _ in shapes]
        sizes = [
            count * _ring_bytes(size, has_steps)
            for count, (_, size) in zip(entries, shapes, strict=True)
        ]
        with pool or nullcontext():
            rings = torch.empty(sum(sizes), dtype=torch.uint8, device=device).split(sizes)
            steps = torch.empty(sum(entries) * has_steps, 2, dtype=STEP_DTYPE, device=device)
        contents = torch.zeros(len(shapes), rows, 3, dtype=torch.int32, device=device)
        return [
            cls(
                rings[at].view(rows, heads, tokens, 2, 2, size // (1 + has_steps)),
                contents[at],
                steps.split(entries)[at].view(rows, heads, tokens, 2) if has_steps else None,
            )
            for at, (heads, size) in enumerate(shapes)
        ]

    @staticmethod
    def bytes_per_row(tokens: int, heads: int, head_size: int, *, has_steps: bool = False) -> int:
        step_bytes = 2 * STEP_DTYPE.itemsize * has_steps
        return tokens * heads * (_ring_bytes(head_size, has_steps) + step_bytes)


def _ring_bytes(head_size: int, has_steps: bool) -> int:
    """Of one head's K and V."""
    return 2 * head_size * (1 if has_steps else 2)
