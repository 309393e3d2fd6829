"""Steps requests through one layer's attention, and keeps what each step should have computed."""

from dataclasses import dataclass, field
from itertools import takewhile

import torch

import kvq_plugin as kvq
from kvq_plugin.ops.attention import flash
from kvq_plugin.ops.attention.prefill_plan import Varlen
from kvq_plugin.ops.attention.softmax import Softmax
from kvq_plugin.ops.attention.window import RecentWindow, WindowShape
from kvq_plugin.runtime.attention.batch import Batch, chunks_of, is_decodable
from kvq_plugin.runtime.attention.layer import EngineKernels, LayerAttention
from kvq_plugin.runtime.attention.leases import Leases
from support import kvq4
from support.attention import assert_close, empty_caches, exact_attention, write
from support.tensors import E4M3, KVQ4, paged

PAGE, PAGES_A_REQUEST, MOST_REQUESTS, LONGEST_DECODE = 16, 25, 6, 8


def plain_kernel(query, key, value, output, varlen, softmax):
    """What an engine's prefill kernel computes. A query without keys gets what FA2 gives it."""
    totals, ends = [], (varlen.query_starts.tolist(), varlen.key_starts.tolist())
    assert varlen.most_keys >= max(varlen.key_starts.diff())
    assert varlen.most_queries >= max(varlen.query_starts.diff())
    for index in range(len(ends[0]) - 1):
        rows, columns = (slice(*one[index : index + 2]) for one in ends)
        q = query[rows].float().transpose(0, 1)
        k, v = (
            x[columns].float().transpose(0, 1).repeat_interleave(len(q) // x.shape[1], 0)
            for x in (key, value)
        )
        logits = q @ k.mT * softmax.scale
        logits = softmax.cap * (logits / softmax.cap).tanh() if softmax.cap else logits
        if varlen.is_causal:
            positions = torch.arange(k.shape[1], device=q.device)
            back = torch.arange(-q.shape[1], 0, device=q.device)[:, None] + k.shape[1] - positions
            logits[:, (back < 0) | (back >= (softmax.sliding_window or 10**9))] = -torch.inf
        totals.append(logits.logsumexp(-1))
        if softmax.sinks is not None:
            totals[-1] = totals[-1].logaddexp(softmax.sinks[:, None])
        totals[-1] = totals[-1].nan_to_num(nan=torch.nan, neginf=torch.inf)
        output[rows] = ((logits - totals[-1][..., None]).exp() @ v).transpose(0, 1)
    return torch.nn.functional.pad(torch.cat(totals, dim=1), (0, len(query) - ends[0][-1]))


def plain_varlen_attention(q, k, v, cu_seqlens_q, cu_seqlens_k, *, out=None, **options):
    """`plain_kernel`, with the arguments of SGLang's FlashAttention-3."""
    if out is None:
        dtype = q.dtype if q.itemsize > 1 else torch.bfloat16
        out = q.new_empty(*q.shape[:2], v.shape[-1], dtype=dtype)
    keys_seen = options.get("window_size", (-1,))[0] + 1
    softmax = Softmax(options["softmax_scale"], keys_seen, *map(options.get, ("softcap", "sinks")))
    most = (options["max_seqlen_q"], options["max_seqlen_k"])
    varlen = Varlen(cu_seqlens_q, cu_seqlens_k, *most, options["causal"])
    lse = plain_kernel(q, k, v, out, varlen, softmax)
    return (out, lse) if options.get("return_softmax_lse", True) else out


def plain_paged_attention(q, k_cache, v_cache, page_table, cache_seqlens, cu_seqlens_q, **options):
    """FlashAttention over an FP8 cache, as an engine calls it."""
    page_size = k_cache.shape[1]
    rows = [row[:, None] * page_size + torch.arange(page_size).to(row) for row in page_table]
    slots = torch.cat([one.flatten()[:end] for one, end in zip(rows, cache_seqlens, strict=True)])
    given = (options.get(f"{side}_descale") for side in "qkv")
    scales = [torch.ones(1).to(q.device) if one is None else one[0].contiguous() for one in given]
    if (absorbed := options.get("qv")) is None:
        key, value = kvq.read_kv(k_cache, v_cache, slots.long(), *scales[1:], torch.float32)
    else:  # MLA, whose cache SGLang has converted to Q's dtype
        rotary, value = (one.flatten(0, 1)[slots] for one in (k_cache, v_cache))
        options["out"] = torch.empty_like(absorbed)
        q, key = torch.cat([absorbed, q], dim=-1), torch.cat([value, rotary], dim=-1)
    key_starts = torch.cat([cache_seqlens[:1] * 0, cache_seqlens.cumsum(0)])
    options = {"sinks": None, **options, "max_seqlen_k": cache_seqlens.max()}
    if options.get("out") is None:
        options["out"] = torch.empty(*q.shape[:2], value.shape[-1], dtype=torch.bfloat16)
    query = q.float() * scales[0].max()
    options.setdefault("return_softmax_lse", False)
    return plain_varlen_attention(query, key, value, cu_seqlens_q, key_starts, **options)


def plain_flash_attention(q, k, v, *, out, cu_seqlens_q, cu_seqlens_k=None, s_aux=None, **options):
    """With the arguments of vLLM's."""
    options |= {"out": out, "sinks": s_aux}
    if (table := options.get("block_table")) is not None:
        return plain_paged_attention(q, k, v, table, options["seqused_k"], cu_seqlens_q, **options)
    return plain_varlen_attention(q, k, v, cu_seqlens_q, cu_seqlens_k, **options)


def plain_paged_kernel(query, output, cache, sequences, softmax):
    options = flash.options_of(softmax) | flash.descales_of(cache, sequences)
    options |= {"out": output, "causal": True, "max_seqlen_q": sequences.query_tokens}
    return plain_paged_attention(query, cache.key, cache.value, *sequences[:3], **options)[1]


@dataclass
class Request:
    pages: torch.Tensor
    rows: torch.Tensor  # [K or V, tokens, heads, size], as they are read outside the cache
    newest: torch.Tensor | None = None  # the last write's rows, as the model made them
    images: tuple = ()
    written: set = field(default_factory=set)  # the positions that its window should hold


class Layer:
    def __init__(
        self,
        device,
        *,
        window=8,
        rows=MOST_REQUESTS,
        capacity=1000,
        heads=2,
        size=32,
        dtype=torch.float16,
        fp8=E4M3,
        kernel=plain_kernel,
        paged_kernel=None,
        long_prefix=None,
        padding_slot=-1,
        decodes_last=False,
        key_offset=0,
        has_feedback=None,
        **softmax,
    ):
        self.device, self.window, self.shape, self.dtype = (
            torch.device(device),
            window,
            (heads, size),
            dtype,
        )
        self.softmax = Softmax(
            **{"scale": 0.2, "sliding_window": None, "cap": None, "sinks": None} | softmax
        )
        self.padding_slot, self.decodes_last = padding_slot, decodes_last
        self.kernels, self.key_offset = EngineKernels(kernel, paged_kernel), key_offset
        pages, self.steps = (MOST_REQUESTS * PAGES_A_REQUEST, PAGE, heads), None
        if fp8 == KVQ4:
            *self.caches, self.steps = kvq4.empty_cache(*pages, size, device=device)
        else:
            self.caches = empty_caches(*pages, [size, size], "vllm", fp8, device)
        self.scales = [
            2.0 ** -torch.arange(first, first + heads, device=device) for first in (0, 2)
        ]
        self.leases = Leases(rows, MOST_REQUESTS, self.device)
        self.cache = paged(self.caches, self.scales, self.steps)
        shape = WindowShape(self.cache.format, heads, size)
        recent = RecentWindow.stack(1, rows, window, shape, device)[0]
        recent.ring.fill_(0xFF)  # NaN
        if fp8 == KVQ4:
            recent.vector_scales.fill_(torch.nan)
        workspace = torch.empty(2, capacity * heads * size * 2, dtype=torch.uint8, device=device)
        self.attention = LayerAttention(
            name="",
            format=shape.format,
            workspace=workspace,
            workspace_tokens=capacity,
            on_fallback=print,
            window=recent,
            leases=self.leases.table,
            has_feedback=has_feedback,
            sees_images=True,
            joined_from=1 if paged_kernel else None,
            long_prefix=long_prefix,
        )
        self.requests = {}

    def start(self, name, place=0, cached=0, images=()):
        """`cached` tokens arrive in its pages with no step, as from a prefix hit or a connector."""
        self.leases.release(name)
        pages = torch.arange(PAGES_A_REQUEST, device=self.device).flip(0) * MOST_REQUESTS + place
        self.requests[name] = Request(pages.int(), self._random(2, 0), images=images)
        self.load(name, cached)

    def finish(self, name):
        self.leases.release(name)
        del self.requests[name]

    def load(self, name, tokens):
        self._append(self.requests[name], tokens)
        if tokens:
            self.requests[name].written.clear()

    def rewind(self, name, tokens):
        request = self.requests[name]
        request.rows = request.rows[:, : request.rows.shape[1] - tokens]
        request.written &= set(range(request.rows.shape[1]))

    def step(self, *, is_dummy=False, **tokens):
        """Checks the step, and returns how many tokens each request's window holds."""
        names = sorted(tokens, key=tokens.get, reverse=self.decodes_last)
        requests, counts = [self.requests[name] for name in names], [tokens[one] for one in names]
        self.leases.assign(names)
        slots = torch.cat([self._append(*pair) for pair in zip(requests, counts, strict=True)])
        new = torch.cat([one.newest for one in requests], dim=1)
        lengths, starts = (
            [one.rows.shape[1] for one in requests],
            [0, *torch.tensor(counts).cumsum(0).tolist()],
        )
        chunks = chunks_of(starts, lengths, dict(enumerate(one.images for one in requests)))
        in_order = chunks[::-1] if self.decodes_last else chunks
        short = len(list(takewhile(lambda one: is_decodable(one, LONGEST_DECODE), in_order)))
        everyone = range(len(counts))
        decodes = everyone[len(counts) - short :] if self.decodes_last else everyone[:short]
        batch = Batch(
            block_table=torch.stack([one.pages for one in requests]),
            seq_lens=slots.new_tensor(lengths).int(),
            query_starts=slots.new_tensor(starts).int(),
            slots=slots.fill_(self.padding_slot) if is_dummy else slots,
            padding_slot=self.padding_slot,
            query_tokens=max(counts),
            decodes=decodes,
            decode_tokens=LONGEST_DECODE,
            chunks=[one for one in chunks if one.sequence not in decodes],
        )
        query = self._random(3, starts[-1]).transpose(0, 1).flatten(1, 2) * 2
        output = torch.full_like(query, torch.nan)
        codes = query.to(E4M3) if self.kernels.paged else None
        query = query if codes is None else codes.to(self.dtype)
        self.attention.attend(
            query, *new, output, self.cache, self.softmax, batch, self.kernels, codes
        )

        unrounded = {}
        for index, (request, length, count) in enumerate(
            zip(requests, lengths, counts, strict=True)
        ):
            new_positions = set(range(length - count, length))
            has_window = self.leases.table[index, 0] >= 0 and not is_dummy
            if is_dummy:
                request.written.clear()
            if has_window:
                request.written = {
                    one for one in request.written | new_positions if one >= length - self.window
                }
            exact = (
                new_positions if index not in decodes else request.written if has_window else set()
            )
            rows = slice(*starts[index : index + 2])
            self._check(request, sorted(exact), query[rows], output[rows], index in decodes)
            unrounded[names[index]] = len(request.written) * has_window
        return {name: int(count) for name, count in unrounded.items()}

    def _check(self, request, exact, query, output, is_decode):
        slots, unrounded = self._slots(request, 0, request.rows.shape[1]), request.rows.float()
        if self.steps is None:
            seen = torch.stack(kvq.read_kv(*self.caches, slots, *self.scales, torch.float32))
        else:
            seen = torch.stack(kvq4.read(self.caches, self.steps, slots, self.scales)).float()
            if is_decode:
                unrounded = kvq4.as_in_the_window(unrounded, self.scales)
            else:  # Prefill's workspace has the model's dtype.
                seen = seen.to(self.dtype).float()
        if not is_decode and len(query) == len(slots):  # Nothing is read from the cache.
            unrounded = request.newest.float()
        cached, seen[:, exact] = seen.clone(), unrounded[:, exact]
        long = self.attention.long_prefix
        is_long = long and not is_decode and len(slots) - len(query) >= long.cached
        tolerance = 0.002 if self.dtype == torch.float16 else 0.01
        if (is_decode or is_long) and self.kernels.paged not in (None, plain_paged_kernel):
            tolerance = 0.06  # It rounds the weights to FP8.
        exact = exact_attention(query, *seen, *self.softmax, images=request.images)
        for row in range(long.nearest, len(query)) if is_long else ():
            older = len(slots) - len(query) + row + 1 - long.nearest
            mixed = torch.cat([cached[:, :older], seen[:, older:]], dim=1)
            exact[row] = exact_attention(query, *mixed, *self.softmax, images=request.images)[row]
        assert_close(output, exact, tolerance)

    def _random(self, count, tokens):
        return torch.randn(count, tokens, *self.shape, device=self.device).to(self.dtype)

    def _slots(self, request, start, end):
        positions = torch.arange(start, end, device=self.device)
        return request.pages.long()[positions // PAGE] * PAGE + positions % PAGE

    def _append(self, request, tokens):
        new, length = self._random(2, tokens), request.rows.shape[1]
        new[0] += self.key_offset
        slots = self._slots(request, length, length + tokens)
        write(new, self.caches, self.steps, slots, self.scales)
        request.newest, request.rows = new, torch.cat([request.rows, new], dim=1)
        if self.steps is None:
            self._round_offset_channels(request, length)
        return slots

    def _round_offset_channels(self, request, first):
        slots = self._slots(request, 0, request.rows.shape[1])
        cached, _ = kvq.read_kv(*self.caches, slots, *self.scales, self.dtype)
        codes = self.caches[0].view(torch.uint8)[slots // PAGE, slots % PAGE]
        for position in range(first, len(slots)):
            low, high = codes[max(position - 15, 0) :][:16].aminmax(dim=0)
            is_kept = high - low <= 1
            if self.attention.has_feedback is not None:
                is_kept[self.attention.has_feedback.bool()] = False
            request.rows[0, position][is_kept] = cached[position][is_kept]
