"""What an adapter finds out about its engine. Facts hold no decision and no engine object."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from kvq_plugin.formats.cache_format import CacheFormat
from kvq_plugin.runtime.sharding import HeadShard
from kvq_plugin.shaping.channel_order import EngineChannels

AttentionMode = Literal["auto", "kvq", "joined", "stock"]


@dataclass(frozen=True, kw_only=True)
class BackendFacts:
    """A layer's attention backend."""

    names: tuple[str, ...]  # two where prefill and decode differ
    scaling_backends: tuple[str, ...]  # all of this engine's that apply a layer's K and V scales
    reads_per_head_scales: bool = False
    reads_latent_scale: bool = False  # MLA
    ignores_scales_at_this_head_size: bool = False
    splits_context: bool = False  # context parallelism
    scales_split_context: bool = True
    own_writers: tuple[str, ...] = ()  # those of `names` that write the cache without calling kvq

    @property
    def name(self) -> str:
        return "+".join(self.names)


@dataclass(frozen=True, kw_only=True)
class LayerFacts:
    name: str
    index: int | None  # None in a draft model
    heads: HeadShard
    head_size: int
    backend: BackendFacts
    format: CacheFormat | None  # None for any other cache, such as a 16-bit one
    channels: EngineChannels = field(default_factory=EngineChannels)
    has_certain_index: bool = True

    # The cache
    is_mla: bool = False
    has_block_scales: bool = False
    shares_with: str | None = None  # the layer whose cache it reads
    has_several_modules: bool = False
    layout_unsupported_reason: str | None = None  # a setting that needs the engine's own layout
    fp8_reason: str | None = None  # why it has FP8 in place of the format that was asked for
    stock_refusal: str | None = None  # why the engine's kernel cannot read it on this card

    # Who writes it
    write_unsupported_reason: str | None = None  # why the adapter leaves it to the engine
    model_writes_cache: bool = False
    fusing_pass: str | None = None  # a compiler pass that writes the cache

    # Its attention
    custom_attention: str | None = None  # the class, if it is not the engine's plain causal one
    model_rounds_query: bool = False
    shaping_unsupported_reason: str | None = None  # a change in the engine
    has_sinks_or_softcap: bool = False
    attention_unsupported_reason: str | None = None  # why the adapter cannot give it kvq's
    extra_mask: str | None = None  # a mask or bias that kvq's attention lacks
    group: int = 1  # query heads for each KV head
    value_head_size: int | None = None  # None where it is K's
    sliding_window: int | None = None
    local_chunk: int | None = None  # A query sees only its own chunk of this many positions.
    sees_images: bool = False  # An image's tokens all see each other.

    @property
    def head_sizes(self) -> tuple[int, int]:
        return self.head_size, self.value_head_size or self.head_size


@dataclass(frozen=True, kw_only=True)
class WorkerFacts:
    engine: str = ""
    config: Mapping[str, Any]  # as in the model's config.json
    max_model_len: int
    has_quantized_cache: bool  # in a format that kvq knows
    stage: Collection[int] | None = None  # under pipeline parallelism, its layers with such caches
    has_own_profile: bool = False  # then a layer that cannot be shaped keeps scales alone
    profile_is_optional: bool = False  # and one that cannot take its scales keeps the engine's
    may_refit: bool = False  # The profile may be replaced while the engine runs.

    attention: AttentionMode = "stock"
    recent_tokens: int = 0
    may_lengthen_window: bool = False  # The operator has left its length to kvq,
    may_limit_requests: bool = False  # and how many requests run at once.
    sampling_percent: float = 0  # of the worker's time, for the live error
    max_requests: int = 1  # in one step
    batch_tokens: int = 1  # the most new tokens in one step
    decode_tokens: int = 1  # of one request in a decode step, its draft tokens included
    drafts_trees: bool = False
