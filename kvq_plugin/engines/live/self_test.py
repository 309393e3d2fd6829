"""Proves kvq's attention at start-up, on this card and through this engine's runner.

A few steps run with random Q, K and V in one layer of each kind, so the weights do not matter. The
reference takes its lengths and its window from the script, and not from the engine's metadata.
"""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from kvq_plugin.engines.live.attention import attend
from kvq_plugin.engines.live.model import LiveLayer, LiveModel, Step
from kvq_plugin.engines.patch import replaced
from kvq_plugin.errors import one_line
from kvq_plugin.formats.cache_format import K, V
from kvq_plugin.ops.attention.offset_channels import keep_offsets_rounded
from kvq_plugin.ops.attention.prefill_plan import LongPrefix
from kvq_plugin.ops.attention.softmax import Softmax
from kvq_plugin.ops.cache.view import PagedCache
from kvq_plugin.runtime.attention import crossover
from kvq_plugin.runtime.attention.batch import Batch
from kvq_plugin.runtime.attention.crossover import Choice
from kvq_plugin.runtime.attention.layer import EngineKernels, LayerAttention
from kvq_plugin.runtime.attention.memory import AttentionMemory
from kvq_plugin.runtime.facts import WorkerFacts

_CHUNK = 24  # Two of them outgrow the default window.
_DECODED = 8
_TOLERANCE = 0.03  # The kernels are within 1%, and one wrong token in 50 gives about 20%.
_JOINED_TOLERANCE = 0.06  # An engine's FP8 kernel rounds the weights too.
_ROUNDING_TOLERANCE = 0.7  # Four bits lose up to 30%, and another token's values differ by 140%.
_INPUTS = ("query", "key", "value", "q", "k", "v", "q_rope", "k_rope")


@dataclass
class Result:
    """Of one rank."""

    fault: str | None = None
    joined_fault: str | None = None  # of the way through the engine's kernel alone
    choices: dict[str, Choice] = field(default_factory=dict)  # by layer


def run(model: LiveModel, memory: AttentionMemory | None) -> Result:
    """Every rank must come here, even one without `memory`."""
    longest = min(model.longest_run or model.context, model.context)
    chunk = max(_CHUNK, model.worker.recent_tokens * 3 // 4)
    chunk = max(min(chunk, (longest - _DECODED - 1) // 2), 1)
    prompt = 2 * chunk
    script = [
        ("a prefill", Step(0, prompt), False),
        ("a prefill", Step(0, chunk, text=1), False),
        ("a chunked prefill", Step(chunk, prompt, False, text=1), False),
        ("a decode of several tokens", Step(prompt, prompt + 3, False, text=1), False),
        ("a decode of several tokens", Step(prompt + 3, prompt + 6, False, text=1), True),
        ("a decode", Step(prompt + 6, prompt + 7, False, text=1), True),
        ("a decode", Step(prompt + 7, prompt + _DECODED, False, text=1), False),
        # The last request has left other tokens at these positions of the window.
        ("a reused row", Step(prompt, prompt + 1), False),
        ("a prefill", Step(0, chunk), False),
        ("a chunked prefill", Step(chunk, prompt, False), True),
    ]
    by_name = memory.by_name if memory else {}
    layers = [layer for layer in model.layers if layer.facts.name in by_name]
    kinds = {layer.facts.name: _kind(layer, by_name[layer.facts.name]) for layer in layers}
    checks = {
        kinds[layer.facts.name]: _Check(layer, by_name[layer.facts.name])
        for layer in layers
        if layer.facts.shares_with is None
    }
    result, may_join = Result(), model.worker.attention != "kvq"

    with ExitStack() as stack:
        if memory:
            stack.enter_context(memory.with_a_window())
        run_step = stack.enter_context(model.requests(prompt + _DECODED, texts=2))
        for check in checks.values():
            check.install(stack, workspace_tokens=chunk + chunk // 2)
        for name, step, joins in script:  # To its end, because the other ranks run it too.
            for check in checks.values():
                check.begin(step, joins=joins and may_join)
            run_step(step, [0] * (prompt + _DECODED))
            for check in (one for one in checks.values() if one.fault):
                if check.was_joined:
                    result.joined_fault = result.joined_fault or f"in {name}, {check.fault}"
                else:
                    result.fault = result.fault or f"in {name}, {check.fault}"
        idle = (
            f"it did not run in {name}" for name, one in by_name.items() if not one.has_attended
        )
        result.fault = result.fault or next(idle, None)
        if not (result.fault or result.joined_fault):
            chosen = {kind: check.choose(model.worker) for kind, check in checks.items()}
            unchecked = Choice(None, "no other way was tested")
            result.choices = {name: chosen.get(kind, unchecked) for name, kind in kinds.items()}
    return result


def _kind(layer: LiveLayer, attention: LayerAttention) -> object:
    own, masks = layer.facts, (layer.facts.sliding_window, layer.facts.local_chunk)
    is_shaped = attention.tables is not None
    return (
        own.heads,
        own.head_sizes,
        own.group,
        masks,
        own.has_sinks_or_softcap,
        own.format,
        is_shaped,
    )


class _Check:
    """Follows one layer."""

    def __init__(self, layer: LiveLayer, attention: LayerAttention) -> None:
        self._layer, self._attention = layer, attention
        self._generator = torch.Generator().manual_seed(0)  # An engine seeds the global one.
        self._unrounded: dict[int, list[Tensor]] = {}  # each text's K and V
        self._may_join_prefill = False  # known after the first step
        self.begin(Step(0, 0), joins=False)

    def install(self, stack: ExitStack, *, workspace_tokens: int) -> None:
        """In so small a workspace, a cached prefix comes in pieces."""
        module, attention = self._layer.module, self._attention
        forward = functools.partial(self._forward_random, module.forward)
        stack.enter_context(replaced(module, "forward", forward))
        stack.enter_context(
            replaced(attention, "attend", functools.partial(self._attend, attention.attend))
        )
        if not self._layer.facts.sliding_window:
            stack.enter_context(replaced(attention, "workspace_tokens", workspace_tokens))

    def begin(self, step: Step, *, joins: bool) -> None:
        self._step, self._is_compared, self._difference = step, False, ""
        self._attention.joined_from, self.was_joined = 1 if joins else None, False
        long = LongPrefix(step.first, nearest=step.first, pairs=1)  # New tokens stay unrounded.
        self._attention.long_prefix = long if joins and self._may_join_prefill else None
        if step.is_new_request:
            self._request_start = step.first

    @property
    def fault(self) -> str | None:
        name, reason = self._layer.facts.name, self._attention.fallback_reason
        if not self._is_compared:
            return f"it did not run in {name}" + (f" ({reason})" if reason else "")
        return f"{name} {self._difference}" if self._difference else None

    def choose(self, worker: WorkerFacts) -> Choice:
        joins_prefill = self._may_join_prefill and worker.attention != "kvq"
        return self._choose_decode(worker)._replace(
            long_prefix=LongPrefix() if joins_prefill else None
        )

    def _choose_decode(self, worker: WorkerFacts) -> Choice:
        query, cache, softmax, kernels = self._last_call
        if worker.attention == "kvq":
            return Choice(None, "KVQ_ATTENTION is kvq")
        if cause := self._attention.joining_obstacle(cache, softmax, kernels):
            return Choice(None, cause)
        if worker.drafts_trees:
            return Choice(None, "the engine's kernel is given no tree of drafts")
        if worker.attention == "joined":
            return Choice(1, "KVQ_ATTENTION is joined")
        if not query.is_cuda:
            return Choice(None, "nothing is timed on a CPU")
        try:
            return crossover.measure(worker, query, cache, softmax, self._attention, kernels)
        except Exception as error:  # An engine's kernel can fail in any way.
            return Choice(None, one_line(f"timing the engine's kernel raised {error!r}"))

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
        kernels: EngineKernels,
        codes: Tensor | None,
        *rest: Any,
    ) -> None:
        step, tokens = self._step, self._step.end - self._step.first
        new = [key[:tokens].to("cpu", copy=True), value[:tokens].to("cpu", copy=True)]
        earlier = self._unrounded.get(step.text, new)
        self._unrounded[step.text] = [
            torch.cat([old[: step.first], rows]) for old, rows in zip(earlier, new, strict=True)
        ]
        self._last_call = (query, cache, softmax, kernels)
        self._may_join_prefill = self._attention.may_join_prefill(cache, softmax, kernels)
        self._is_compared, self.was_joined = True, codes is not None
        if codes is not None:  # Q's rounding was fitted to real keys, and is large beside these.
            query = self._attention.rounded_query(codes, query.dtype)
        try:
            stock(query, key, value, output, cache, softmax, batch, kernels, codes, *rest)
            if batch.decodes or not cache.is_latent:  # The engine prefills a latent.
                self._compare(query[:tokens], output[:tokens], cache, softmax, batch)
        except Exception as error:  # Here, since the other ranks wait for this step to end.
            self._difference = one_line(f"raised {error!r}")
        output.zero_()  # Later layers never see what random inputs made.

    def _compare(
        self, query: Tensor, output: Tensor, cache: PagedCache, softmax: Softmax, batch: Batch
    ) -> None:
        step = self._step
        pages = batch.block_table[0, : -(-step.end // cache.page_size)].tolist()
        copy = _copy_of_pages(cache, pages)
        sides = [self._as_read(side, copy, bool(batch.decodes)) for side in (K, V)]
        if cache.is_latent:
            sides[V] = sides[K][..., : output.shape[-1]]
        sinks = None if softmax.sinks is None else softmax.sinks.cpu()
        q, k, v = (x.transpose(0, 1)[None] for x in (query.cpu(), *sides))
        expected = attend(self._layer.softmax._replace(sinks=sinks), q, k, v)[0]
        tolerance = _JOINED_TOLERANCE if self.was_joined else _TOLERANCE
        if not (error := _relative_error(output.cpu(), expected)) <= tolerance:
            self._difference = self._difference or f"differs from the reference by {error:.0%}"

    def _as_read(self, side: int, cache: PagedCache, is_decode: bool) -> Tensor:
        """The text's K or V as attention should see it: from the cache, and then unrounded."""
        step, window = self._step, self._attention.window
        unrounded = self._unrounded[step.text][side]
        boundary, dtype = step.first, unrounded.dtype
        if is_decode:
            held = window.tokens if window else 0
            boundary, dtype = max(self._request_start, step.end - held), torch.float32
        slots, scale = torch.arange(step.end), cache.scale(side)
        cached = cache.read(side, slots[:boundary], dtype)

        # An engine need not write what no query will see again.
        first = self._layer.softmax.first_seen(step.first)
        limit = scale * cache.format.max
        written = unrounded[first:boundary].float().clamp(-limit, limit)
        if not _relative_error(cached[first:], written) <= _ROUNDING_TOLERANCE:
            self._difference = "does not find its tokens in the cache"
        cached[:first] = 0

        recent = unrounded[boundary:].to(dtype)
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
