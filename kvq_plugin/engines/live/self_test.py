"""Proves kvq's attention at start-up, on this card and through this engine's runner.

A few steps run with random Q, K and V in one layer of each kind, so the weights do not matter. The
reference takes its lengths and its window from the script, and not from the engine's metadata.
"""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from kvq_plugin.engines.live.attention import attend
from kvq_plugin.engines.live.model import LiveLayer, LiveModel, Step, replaced
from kvq_plugin.formats.cache_format import K, V
from kvq_plugin.ops.attention.offset_channels import keep_offsets_rounded
from kvq_plugin.ops.attention.softmax import Softmax
from kvq_plugin.ops.cache.view import PagedCache
from kvq_plugin.runtime.attention.batch import Batch
from kvq_plugin.runtime.attention.layer import LayerAttention
from kvq_plugin.runtime.attention.memory import AttentionMemory

_CHUNK = 24  # Two of them outgrow the default window.
_TOLERANCE = 0.03  # The kernels are within 1%, and one wrong token in 50 gives about 20%.
_ROUNDING_TOLERANCE = 0.7  # Four bits lose up to 30%, and another token's values differ by 140%.
_INPUTS = ("query", "key", "value", "q", "k", "v")


def mismatch(model: LiveModel, memory: AttentionMemory | None) -> str | None:
    """What is wrong on this rank. Every rank must come here, even one without `memory`."""
    longest = min(model.longest_run or model.context, model.context)
    chunk = max(min(_CHUNK, (longest - 3) // 2), 1)
    prompt = 2 * chunk
    script = [
        ("a prefill", Step(0, prompt)),
        ("a prefill", Step(0, chunk, text=1)),
        ("a chunked prefill", Step(chunk, prompt, False, text=1)),
        ("a decode", Step(prompt, prompt + 1, False, text=1)),
        ("a decode", Step(prompt + 1, prompt + 2, False, text=1)),
        # The last request has left other tokens at these positions of the window.
        ("a reused row", Step(prompt, prompt + 1)),
    ]
    by_name, kinds, found = memory.by_name if memory else {}, {}, []
    layers = [layer for layer in model.layers if layer.facts.name in by_name]
    for layer in layers:
        own = layer.facts
        kinds[own.heads, own.head_size, own.group, own.sliding_window, own.format] = layer
    checks = [_Check(layer, by_name[layer.facts.name]) for layer in kinds.values()]

    with ExitStack() as stack:
        if memory:
            stack.enter_context(memory.with_a_window())
        run = stack.enter_context(model.requests(prompt + 2, texts=2))
        for check in checks:
            check.install(stack)
        for name, step in script:  # To its end, because the other ranks run it too.
            for check in checks:
                check.begin(step)
            run(step, [0] * (prompt + 2))
            found += [f"in {name}, {one.fault}" for one in checks if one.fault]
    idle = (name for name, attention in by_name.items() if not attention.has_attended)
    return next(iter(found), None) or next((f"it did not run in {name}" for name in idle), None)


class _Check:
    """Follows one layer."""

    def __init__(self, layer: LiveLayer, attention: LayerAttention) -> None:
        self._layer, self._attention = layer, attention
        self._generator = torch.Generator().manual_seed(0)  # An engine seeds the global one.
        self._unrounded: dict[int, Tensor] = {}  # each text's [K or V, tokens, heads, head_size]
        self.begin(Step(0, 0))

    def install(self, stack: ExitStack) -> None:
        module, attention = self._layer.module, self._attention
        forward = functools.partial(self._forward_random, module.forward)
        stack.enter_context(replaced(module, "forward", forward))
        stack.enter_context(
            replaced(attention, "attend", functools.partial(self._attend, attention.attend))
        )

    def begin(self, step: Step) -> None:
        self._step, self._is_compared, self._difference = step, False, ""
        if step.is_new_request:
            self._request_start = step.first

    @property
    def fault(self) -> str | None:
        name, reason = self._layer.facts.name, self._attention.fallback_reason
        if not self._is_compared:
            return f"it did not run in {name}" + (f" ({reason})" if reason else "")
        return f"{name} {self._difference}" if self._difference else None

    def _forward_random(self, stock: Callable[..., Any], *args: Any, **options: Any) -> Any:
        def like(x: Tensor | None) -> Tensor | None:
            if x is None:
                return None
            return torch.randn(x.shape, generator=self._generator, device="cpu").to(x)

        options |= {name: like(options[name]) for name in _INPUTS if name in options}
        return stock(*map(like, args[:3]), *args[3:], **options)

    def _attend(
        self,
        stock: Callable[..., None],
        query: Tensor,
        key: Tensor,
        value: Tensor,
        output: Tensor,
        cache: PagedCache,
        softmax: Softmax,
        batch: Batch,
        kernel: Any,
    ) -> None:
        stock(query, key, value, output, cache, softmax, batch, kernel)
        step, tokens = self._step, self._step.end - self._step.first
        new = torch.stack([key[:tokens].cpu(), value[:tokens].cpu()])
        earlier = self._unrounded.get(step.text, new)[:, : step.first]
        self._unrounded[step.text] = torch.cat([earlier, new], dim=1)

        pages = batch.block_table[0, : -(-step.end // cache.page_size)].tolist()
        copy = _copy_of_pages(cache, pages)
        sides = [self._as_read(side, copy, bool(batch.decodes)) for side in (K, V)]
        sinks = None if softmax.sinks is None else softmax.sinks.cpu()
        q, k, v = (x.transpose(0, 1)[None] for x in (query[:tokens].cpu(), *sides))
        expected = attend(self._layer.softmax._replace(sinks=sinks), q, k, v)[0]
        if not (error := _relative_error(output[:tokens].cpu(), expected)) <= _TOLERANCE:
            self._difference = self._difference or f"differs from the reference by {error:.0%}"
        self._is_compared = True
        output.zero_()  # Later layers never see what random inputs made.

    def _as_read(self, side: int, cache: PagedCache, is_decode: bool) -> Tensor:
        """The text's K or V as attention should see it: from the cache, and then unrounded."""
        step, window, unrounded = (
            self._step,
            self._attention.window,
            self._unrounded[self._step.text],
        )
        boundary, dtype = step.first, unrounded.dtype
        if is_decode:
            held = window.ring.shape[2] if window else 0
            boundary, dtype = max(self._request_start, step.end - held), torch.float32
        slots, scale = torch.arange(step.end), cache.scale(side)
        cached = cache.read(side, slots[:boundary], dtype)

        # An engine need not write what has left a sliding window.
        first = max(step.first + 1 - (self._layer.softmax.sliding_window or step.end), 0)
        limit = scale * cache.format.max
        written = unrounded[side, first:boundary].float().clamp(-limit, limit)
        if not _relative_error(cached[first:], written) <= _ROUNDING_TOLERANCE:
            self._difference = "does not find its tokens in the cache"
        cached[:first] = 0

        recent = unrounded[side, boundary:].to(dtype)
        if is_decode and len(recent):
            recent = cache.format.as_recent(recent, scale, side)
        if side == K and len(recent) and (is_decode or boundary):
            by_head = self._attention.has_feedback
            has_feedback = None if by_head is None else by_head.cpu()
            recent = keep_offsets_rounded(recent, cache, slots, has_feedback)
        return torch.cat([cached, recent])


def _copy_of_pages(cache: PagedCache, pages: list[int]) -> PagedCache:
    """On the CPU, with each position in the slot of that number."""

    def copy(part: Tensor) -> Tensor:
        return torch.stack([part[page] for page in pages]).cpu()

    scales = (cache.k_scale.cpu(), cache.v_scale.cpu())
    pairs = None if cache.vector_scales is None else copy(cache.vector_scales)
    return PagedCache(cache.format, copy(cache.key), copy(cache.value), *scales, pairs)


def _relative_error(found: Tensor, expected: Tensor) -> float:
    return float((found.float() - expected).norm() / expected.norm().clamp_min(1e-30))
