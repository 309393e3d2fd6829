"""What an engine makes of its flags. Each adapter's `forecast` module has a subclass."""

from abc import ABC, abstractmethod
from typing import ClassVar

import torch

from kvq_plugin.engines import settings
from kvq_plugin.engines.forecast.cards import Card
from kvq_plugin.engines.forecast.flags import Flags
from kvq_plugin.engines.forecast.model import LayerShape, Model
from kvq_plugin.errors import InputError
from kvq_plugin.formats import kvq4
from kvq_plugin.formats.fp8 import E4M3, E5M2, FORMATS
from kvq_plugin.formats.registry import ADDED
from kvq_plugin.runtime.facts import BackendFacts, LayerFacts, WorkerFacts
from kvq_plugin.runtime.sharding import HeadShard
from kvq_plugin.shaping.channel_order import EngineChannels

GIB = 2**30
_FP8_DTYPES = {"fp8_e4m3": E4M3.dtype, "fp8_e5m2": E5M2.dtype, kvq4.KVQ4.name: E4M3.dtype}


class Setup(ABC):
    engine: ClassVar[str]
    overrides_flag: ClassVar[str]
    memory_flag: ClassVar[str]  # which fixes the cache's size
    cache_dtypes: ClassVar[dict[str, torch.dtype]] = _FP8_DTYPES

    tensor_ranks: int
    stages: int
    max_model_len: int
    max_requests: int
    batch_tokens: int
    decode_tokens: int
    has_peers: bool
    fit_unsupported_reason: str | None = None  # why kvq could not fit inside it
    cache_bytes: int | None = None  # of one GPU, where a flag gives them
    most_tokens: int | None = None

    def __init__(self, model: Model, flags: Flags, card: Card, default_cache: str) -> None:
        self.model, self.card = model, card
        self.cache = flags.text("kv-cache-dtype") or default_cache

    @abstractmethod
    def facts_of(self, shape: LayerShape) -> LayerFacts:
        """On the first rank."""

    @abstractmethod
    def usable_bytes(self) -> float:
        """Of one GPU, for the weights and the cache."""

    @abstractmethod
    def share_kept(self, sliding_window: int) -> float:
        """Of the tokens that a layer without a sliding window keeps."""

    def worker_facts(self, *, profile_is_auto: bool) -> WorkerFacts:
        return WorkerFacts(
            engine=self.engine,
            config=self.model.config,
            max_model_len=self.max_model_len,
            has_quantized_cache=self.cache in self.cache_dtypes,
            profile_is_auto=profile_is_auto,
            attention=settings.attention_mode(),
            recent_tokens=settings.recent_tokens(),
            sampling_percent=settings.sampling_percent(),
            max_requests=self.max_requests,
            batch_tokens=self.batch_tokens,
            decode_tokens=self.decode_tokens,
        )

    def context_from(self, flags: Flags, flag: str) -> int:
        if (length := flags.count(flag) or self.model.context) is None:
            raise InputError(f"{self.model.identity.name} states no context length; give --{flag}")
        return length

    def plain_facts(self, shape: LayerShape, backend: BackendFacts) -> LayerFacts:
        """Those that are the same in every engine."""
        ranks, fp8_dtype = self.tensor_ranks, self.cache_dtypes.get(self.cache)
        if shape.query_heads % ranks or max(shape.kv_heads, ranks) % min(shape.kv_heads, ranks):
            raise InputError(
                f"{ranks} tensor-parallel ranks cannot share out {shape.query_heads} query heads "
                f"and {shape.kv_heads} KV heads"
            )
        heads = HeadShard.of_rank(0, ranks, max(shape.kv_heads // ranks, 1), shape.kv_heads)
        return LayerFacts(
            name=f"layer {shape.index}",
            index=shape.index,
            heads=heads,
            head_size=shape.head_size,
            backend=backend,
            format=ADDED.get(self.cache) or (FORMATS[fp8_dtype] if fp8_dtype else None),
            # Only the loaded model shows the order of its channels.
            channels=EngineChannels(origin="transformers"),
            is_mla=shape.is_mla,
            shares_with=None if shape.shares_with is None else f"layer {shape.shares_with}",
            write_unsupported_reason=None if fp8_dtype else f"its cache dtype is {self.cache}",
            has_sinks_or_softcap=shape.has_sinks or shape.has_softcap,
            group=shape.query_heads // ranks // heads.count,
            value_head_size=shape.value_head_size,
            sliding_window=shape.sliding_window,
        )
