"""Random paged batches, and attention over them in fp64 that shares no code with kvq."""

import math
from dataclasses import dataclass, replace

import torch

import kvq_plugin as kvq
from support import kvq4
from support.tensors import E4M3, KVQ4, clone_to, paged

LAYOUTS = ("vllm", "vllm by token", "nhd", "hnd")
NAN_CODE = 0x7F


def empty_caches(pages, page_size, heads, sizes, layout, fp8, device="cpu"):
    """Both are [pages, page_size, heads, size], and hold NaN."""

    def filled(*shape):
        return torch.full(shape, NAN_CODE, dtype=torch.uint8, device=device).view(fp8)

    if layout == "vllm":
        return filled(pages, heads, page_size, sum(sizes)).transpose(1, 2).split(sizes, -1)
    if layout == "vllm by token":
        return filled(pages, page_size, heads, sum(sizes)).split(sizes, -1)
    if layout == "hnd":
        return [filled(pages, heads, page_size, size).transpose(1, 2) for size in sizes]
    return [filled(pages, page_size, heads, size) for size in sizes]


@dataclass
class Batch:
    query: torch.Tensor  # [batch, tokens, heads, size]
    caches: list
    table: torch.Tensor
    lengths: torch.Tensor
    scales: list
    steps: torch.Tensor | None = None  # of a kvq4 cache

    @property
    def cache(self):
        return paged(self.caches, self.scales, self.steps)

    def slots(self, index, positions):
        size = self.caches[0].shape[1]
        return self.table[index].long()[positions // size] * size + positions % size

    def stored(self, index):
        """K and V of a sequence, as the cache holds them."""
        slots = self.slots(index, torch.arange(int(self.lengths[index]), device=self.table.device))
        if self.steps is not None:
            return kvq4.read(self.caches, self.steps, slots, self.scales)
        size = self.caches[0].shape[1]
        codes = (cache.view(torch.uint8)[slots // size, slots % size] for cache in self.caches)
        return [
            one.view(self.caches[0].dtype).double() * scale.double().reshape(-1, 1)
            for one, scale in zip(codes, self.scales, strict=True)
        ]

    def attend(self, **options):
        arguments = (*self.caches, self.table, self.lengths, *self.scales)
        return kvq.decode_attention(self.query, *arguments, steps=self.steps, **options)

    def exact(self, **options):
        return torch.stack(
            [
                exact_attention(query, *self.stored(index), **options)
                for index, query in enumerate(self.query)
            ]
        )

    def to(self, device):
        moved = {name: getattr(self, name).to(device) for name in ("query", "table", "lengths")}
        caches = [clone_to(cache, device) for cache in self.caches]
        moved["steps"] = None if self.steps is None else clone_to(self.steps, device)
        return replace(self, **moved, caches=caches, scales=[one.to(device) for one in self.scales])


def random_batch(
    lengths, *, tokens=1, heads=2, group=4, size=128, v_size=None, page_size=16, layout="vllm",
    fp8=E4M3, dtype=torch.bfloat16, per_head=False, device="cpu",
):  # fmt: skip
    """Pages lie in a random order. All that no sequence uses is NaN, and unused entries are -1."""
    counts, sizes = [math.ceil(length / page_size) for length in lengths], [size, v_size or size]
    order = torch.randperm(sum(counts) + 3, device=device).int()
    table = order.new_full((len(lengths), max(counts, default=0) + 1), -1)
    for row, pages in zip(table, order[3:].split(counts), strict=True):
        row[: len(pages)] = pages
    if fp8 == KVQ4:
        *caches, steps = kvq4.empty_cache(len(order), page_size, heads, size, layout, device)
    else:
        caches, steps = empty_caches(len(order), page_size, heads, sizes, layout, fp8, device), None
    batch = Batch(
        query=(torch.randn(len(lengths), tokens, heads * group, size, device=device) * 2).to(dtype),
        caches=caches,
        steps=steps,
        table=table,
        lengths=table.new_tensor(lengths),
        scales=[torch.rand(heads if per_head else 1, device=device) * 0.1 + 0.02 for _ in sizes],
    )
    slots = torch.cat(
        [
            batch.slots(index, torch.arange(length, device=device))
            for index, length in enumerate(lengths)
        ]
    )
    rows = [torch.randn(len(slots), heads, one, device=device, dtype=dtype) for one in sizes]
    write(rows, caches, steps, slots, batch.scales)
    return batch


def plant_offset_channels(batch):
    """K's first channels span one, two and three codes."""
    codes = batch.caches[0].view(torch.uint8)
    for channel in range(3):
        codes[..., channel].random_(0x50, 0x51 + channel)


def write(rows, caches, steps, slots, scales):
    if steps is None:
        kvq.write_kv(*rows, *caches, slots, *scales)
    else:
        kvq4.write_unshaped(rows, caches, steps, slots, scales)


def exact_attention(
    query,
    keys,
    values,
    softmax_scale=None,
    sliding_window=None,
    softcap=None,
    sinks=None,
    local_chunk=None,
    images=(),
):
    """For one sequence, whose last tokens the queries are. All are [tokens, heads, size]."""
    (tokens, heads, size), length = query.shape, len(keys)
    by_kv_head = query.double().transpose(0, 1).reshape(keys.shape[1], -1, size)
    logits = (by_kv_head @ keys.double().permute(1, 2, 0)).view(heads, tokens, length)
    logits = logits * (size**-0.5 if softmax_scale is None else softmax_scale)
    if softcap:
        logits = (logits / softcap).tanh() * softcap
    seen = torch.ones(tokens, length, dtype=torch.bool, device=query.device).tril(length - tokens)
    if sliding_window:
        seen = seen.triu(length - tokens - sliding_window + 1)
    positions = torch.arange(length, device=query.device)
    own = torch.arange(length - tokens, length, device=query.device)[:, None]
    if local_chunk:
        seen &= own // local_chunk == positions // local_chunk
    for image in images:
        seen |= (image.start <= own) & (own < positions) & (positions < image.stop)
    sink = logits.new_full((heads,), -1e300) if sinks is None else sinks.double().clamp(min=-1e300)
    logits = torch.cat(
        [logits.masked_fill(~seen, -torch.inf), sink[:, None, None].expand(-1, tokens, 1)], -1
    )
    weights = logits.softmax(-1)[..., :-1].reshape(*by_kv_head.shape[:2], length)
    return (weights @ values.double().transpose(0, 1)).view(heads, tokens, -1).transpose(0, 1)


def assert_close(found, exact, tolerance=0.004):
    """Each head of each token on its own, so that no wrong row hides among right ones."""
    assert found.shape == exact.shape
    errors = (found.double() - exact).norm(dim=-1)
    limits = tolerance * exact.norm(dim=-1) + 1e-6
    wrong = (~(errors <= limits)).nonzero().tolist()
    assert not wrong, f"up to {(errors / limits).max() * tolerance:.2%}, first at {wrong[:4]}"


def window_entries(ring, rows, positions):
    """[entries, heads, K or V, size], over their scale."""
    planes = ring[rows, :, positions % ring.shape[2]].int()
    return (planes[:, :, 0] | planes[:, :, 1] << 8).short().view(torch.float16)
