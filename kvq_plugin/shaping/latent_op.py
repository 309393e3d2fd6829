"""The op that makes an MLA decode step's Q and new rows from their parts, in one launch."""

import torch
from torch import Tensor

from kvq_plugin.ops.attention.checks import (
    MAX_HEAD_SIZE,
    MAX_ROPE_SIZE,
    PACK,
    check_like,
    has_aligned_rows,
    require_aligned,
)
from kvq_plugin.ops.cache.checks import check_rows
from kvq_plugin.ops.checks import require_one_device
from kvq_plugin.ops.registry import define_op
from kvq_plugin.shaping.latent import LatentShaping

Parts = tuple[Tensor, Tensor]  # the latent and the rotary part, each [tokens, heads, size]


def shape_latent(query: Parts, key: Parts, shaping: LatentShaping | None) -> tuple[Tensor, Tensor]:
    """Absorbed Q, and the rows as they are cached but unrounded."""
    parts = (x if has_aligned_rows(x, PACK) else x.contiguous() for x in (*query, *key))
    width = sum(x.shape[-1] for x in key)
    joined_query, rows = (latent.new_empty(*latent.shape[:2], width) for latent, _ in (query, key))
    tables = (shaping.bias, shaping.gain) if shaping else (None, None)
    torch.ops.kvq.shape_latent.default(*parts, *tables, joined_query, rows)
    return joined_query, rows


def _check(
    query_parts: Parts,
    key_parts: Parts,
    bias: Tensor | None,
    gain: Tensor | None,
    query: Tensor,
    rows: Tensor,
) -> None:
    latent = key_parts[0]
    for name, tensor in {"latent": latent, "query": query, "rows": rows}.items():
        check_rows(tensor, name)
    size, width = latent.shape[-1], rows.shape[-1]
    if size % PACK or width % PACK or width > MAX_HEAD_SIZE + MAX_ROPE_SIZE:
        raise ValueError("latent and rows must have a multiple of 8 channels, up to 576")
    for name, output, parts in (("query", query, query_parts), ("rows", rows, key_parts)):
        if not output.is_contiguous():
            raise ValueError(f"{name} must be contiguous")
        for one, channels in zip((*parts, output), (size, width - size, width), strict=True):
            check_like(one, f"a part of {name}", (*output.shape[:2], channels), latent=latent)
            require_aligned(one, f"a part of {name}", PACK)
    if (bias is None) != (gain is None):
        raise ValueError("bias and gain must be given together")
    for name, table, count in (("bias", bias, width - size), ("gain", gain, 1)):
        if table is not None:
            require_one_device({"latent": latent, name: table})
            if (table.dtype, table.shape, table.is_contiguous()) != (torch.float32, (count,), True):
                raise ValueError(f"{name} must be a contiguous float32 [{count}]")


def _reference(
    query_parts: Parts,
    key_parts: Parts,
    bias: Tensor | None,
    gain: Tensor | None,
    query: Tensor,
    rows: Tensor,
) -> None:
    if bias is not None and gain is not None:
        query_parts = (query_parts[0], (query_parts[1] / gain).to(query.dtype))
        key_parts = (key_parts[0], (key_parts[1] * gain + bias).to(rows.dtype))
    torch.cat(query_parts, dim=-1, out=query)
    torch.cat(key_parts, dim=-1, out=rows)


define_op(
    "shape_latent(Tensor query_latent, Tensor query_rotary, Tensor latent, Tensor rotary, "
    "Tensor? bias, Tensor? gain, Tensor(a!) query, Tensor(b!) rows) -> ()",
    check=_check,
    reference=_reference,
    unpack=lambda *args: (args[:2], args[2:4], *args[4:]),
)
