"""An engine's model as a source of Q, K and V. An adapter says how its engine runs a request."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from kvq_plugin.engines.live import attention
from kvq_plugin.engines.live.checkpoint import Checkpoint
from kvq_plugin.engines.live.ranks import EngineRanks
from kvq_plugin.engines.patch import replaced
from kvq_plugin.errors import InputError
from kvq_plugin.ops.attention.softmax import Softmax
from kvq_plugin.profile.identity import ModelIdentity
from kvq_plugin.runtime import obstacles
from kvq_plugin.runtime.facts import LayerFacts, WorkerFacts
from kvq_plugin.shaping.channel_order import conversion
from kvq_plugin.sources.protocol import Attend, Tap, unchanged


class Step(NamedTuple):
    """A step in which one request computes the positions from `first` up to `end`."""

    first: int
    end: int
    is_new_request: bool = True  # It ends the last one, and finds its earlier tokens in the cache.
    text: int = 0  # Each has pages of its own.


class Run(Protocol):
    def __call__(self, step: Step, tokens: list[int], positions: Tensor | None = None) -> None:
        """`tokens` is the whole text. RoPE turns the step's tokens to `positions`, if given."""


@dataclass(frozen=True)
class LiveLayer:
    module: Any
    facts: LayerFacts
    softmax: Softmax

    @property
    def index(self) -> int:
        assert self.facts.index is not None
        return self.facts.index

    @property
    def is_plain(self) -> bool:
        """Whether `observe` computes what the layer would of a short text.

        If not, the engine's kernel must, and later layers then see the cache's rounding.
        """
        return not (self.facts.extra_mask or self.facts.custom_attention)


class LiveModel(ABC):
    longest_run: int | None = None

    def __init__(
        self,
        worker: WorkerFacts,
        checkpoint: Checkpoint,
        layers: Sequence[LiveLayer],
        *,
        world: Any,
        tensor_group: Any,
    ) -> None:
        self.worker, self.checkpoint, self.layers = worker, checkpoint, layers
        self.identity = ModelIdentity.from_config(worker.config, checkpoint.name)
        self.config: Mapping[str, Any] = worker.config
        self.context, self.dtype = worker.max_model_len, checkpoint.dtype
        heads = {layer.index: layer.facts.heads for layer in layers}
        self.ranks = EngineRanks(world, tensor_group, heads)
        self._by_name = {layer.facts.name: layer for layer in layers}
        self._shared = {layer.facts.shares_with for layer in layers}
        self._kept: dict[str, tuple[Tensor, Tensor]] = {}
        self._run: Run | None = None
        self._tap: Tap = unchanged
        self._tokens = 0
        self._failure: Exception | None = None  # of the tap, in the step that is running

    @functools.cached_property
    def tokenizer(self) -> Any:
        return self.checkpoint.load_tokenizer()

    @abstractmethod
    def requests(self, longest: int | None = None, texts: int = 1) -> AbstractContextManager[Run]:
        """Makes the worker ready to run requests eagerly, and afterwards leaves it as it was."""

    @abstractmethod
    def intercept(self, layer: LiveLayer, stock: Callable[..., Any], *args: Any, **kw: Any) -> Any:
        """Stands for the layer's `forward`, and hands Q, K and V to `observe`."""

    @contextmanager
    def running(self, longest: int | None = None) -> Iterator[None]:
        """`run` works inside this."""
        with ExitStack() as stack, self.ranks.failing_together():
            self._run = stack.enter_context(self.requests(longest))
            for layer in self.layers:
                own = functools.partial(self.intercept, layer, layer.module.forward)
                stack.enter_context(replaced(layer.module, "forward", own))
            stack.callback(self._kept.clear)
            yield

    def run(self, tap: Tap, tokens: list[int], positions: Tensor | None = None) -> None:
        assert self._run is not None
        self._tap, self._tokens = tap, len(tokens)
        try:
            for row in torch.atleast_2d(
                torch.arange(len(tokens)) if positions is None else positions
            ):
                self.ranks.gather(None)  # The model's own collectives would wait for a failed rank.
                self._run(Step(0, len(tokens)), tokens, row)
                if self._failure:
                    raise self._failure
        finally:
            self._tap, self._failure = unchanged, None  # They hold the fit's memory.

    def observe(
        self,
        layer: LiveLayer,
        query: Tensor,
        key: Tensor | None,
        value: Tensor | None,
        sinks: Tensor | None = None,
        *,
        may_be_shaped: bool = True,
    ) -> Tensor:
        """The attention's output, [rows, channels]. Rows past the request's tokens are padding."""
        facts = layer.facts
        softmax = layer.softmax if sinks is None else layer.softmax._replace(sinks=sinks)
        if writer := self._by_name.get(facts.shares_with or ""):
            key, value = self._kept[writer.facts.name]
        if key is None or value is None or min(query.itemsize, key.itemsize) < 2:
            raise InputError(f"cannot see Q, K and V in {facts.name}: the model rounds them itself")
        if facts.name in self._shared:
            self._kept[facts.name] = (key.clone(), value.clone())

        q, k, v = (
            x[: self._tokens].reshape(self._tokens, heads, -1).transpose(0, 1)[None].float()
            for x, heads in (
                (query, query[0].numel() // key[0].numel() * facts.heads.count),
                (key, facts.heads.count),
                (value, facts.heads.count),
            )
        )
        # A profile has transformers' order of channels, so that it serves in any engine.
        if facts.channels.origin == "converted":
            order = conversion(facts.channels, q.shape[-1]).argsort().to(q.device)
            q, k = q[..., order], k[..., order]
        plain = functools.partial(attention.attend, softmax)
        attend = Attend(
            plain,
            with_recent=plain,
            scaling=softmax.scale,
            window=softmax.sliding_window,
            ignores_a_common_shift=not softmax.cap and softmax.sinks is None,
            shares_with=writer.index if writer else None,
            may_be_shaped=may_be_shaped and obstacles.may_ever_shape(facts),
            is_latent=facts.is_mla,
        )
        try:
            attended = self._tap(layer.index, q, k, v, attend)[0]
        except Exception as error:  # The step must go on to its end, as it does on the other ranks.
            self._tap, self._failure = unchanged, error
            attended = v.new_zeros(self._tokens, q.shape[1], v.shape[-1])
        output = attended.flatten(1).to(query.dtype)
        return torch.nn.functional.pad(output, (0, 0, 0, len(query) - self._tokens))
