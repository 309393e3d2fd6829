"""What keeps kvq from writing a layer's cache, scaling it, shaping it or attending over it."""

from collections.abc import Iterable, Sequence

from kvq_plugin.errors import InputError
from kvq_plugin.formats.cache_format import CacheFormat
from kvq_plugin.formats.fp8 import SHAPED_FORMAT
from kvq_plugin.ops.attention.checks import MAX_HEAD_SIZE, MAX_ROPE_SIZE, PACK
from kvq_plugin.ops.attention.mla import LATENT_SIZES
from kvq_plugin.runtime.facts import LayerFacts, WorkerFacts

SCALES_ONLY = "a profile made with --recipe absmax has no such limit"
FEW_BITS_FOR_MLA = "it uses MLA, whose latent has not been judged at so few bits"
SPARSE_MLA = "sparse MLA"  # as a layer's `custom_attention`


def to_writing(layer: LayerFacts, *, is_attended: bool) -> str | None:
    """The engine then keeps its own write, and the status gives this reason."""
    if layer.shares_with and layer.format:
        return "it reads another layer's cache"
    if layer.backend.own_writers == layer.backend.names and not is_attended:
        return _to_any_write(layer) or own_write(layer.backend.names[0])
    return _to_any_write(layer)


def _to_any_write(layer: LayerFacts) -> str | None:
    if layer.model_writes_cache and not layer.write_unsupported_reason:
        return "the model writes the cache in a fused kernel of its own"
    return layer.write_unsupported_reason


def to_scales(layer: LayerFacts, *, are_for_latent: bool = False) -> str | None:
    """Why a profile's scales would give wrong results here, and what to do."""
    backend = layer.backend
    if layer.is_mla and not are_for_latent:
        return (
            "an MLA cache holds a latent, not the K and V of the profile; "
            "calibrate this model, or unset KVQ_PROFILE"
        )
    if are_for_latent and not layer.is_mla:
        return "the profile is for an MLA latent, not this cache's K and V; calibrate again"
    if layer.has_block_scales:
        return "this cache has block scales of its own; unset KVQ_PROFILE"
    if layer.is_mla and (unread := to_scaling_a_latent(layer)):
        return f"{unread}; unset KVQ_PROFILE"
    if not layer.is_mla and (others := set(backend.names).difference(backend.scaling_backends)):
        return (
            f"the {min(others)} backend is not known to undo K and V scales; "
            f"choose one of {', '.join(backend.scaling_backends)} with --attention-backend"
        )
    if backend.ignores_scales_at_this_head_size:
        return (
            f"{backend.name} ignores scales for heads of {layer.head_size}; "
            "use --attention-backend triton"
        )
    if backend.splits_context and not backend.scales_split_context:
        return "context parallelism is not known to undo K and V scales; unset KVQ_PROFILE"
    if layer.model_writes_cache:
        return "the model writes this cache itself; use `kvq export --to compressed-tensors`"
    if not layer.has_certain_index:
        return "its name does not give one layer number; unset KVQ_PROFILE"
    return None


def to_scaling_a_latent(layer: LayerFacts) -> str | None:
    if layer.backend.reads_latent_scale and layer.format:
        return None
    return f"as it is set up here, {layer.backend.name} reads no scale for MLA's latent"


def to_shaping(layer: LayerFacts, *, has_offset: bool, is_shared: bool) -> str | None:
    """Why an unshaped Q or K could meet a shaped one here, or the result would change."""
    if is_shared or layer.shares_with or layer.has_several_modules:
        return "several layers attend to its cache"
    # A backend's own write is no obstacle: it is handed the shaped keys, and stores them.
    if layer.write_unsupported_reason:
        return f"kvq does not write its cache ({layer.write_unsupported_reason})"
    if layer.format and layer.format.range_dtype != SHAPED_FORMAT.dtype:
        return f"its cache is {layer.format.name}; use --kv-cache-dtype fp8_e4m3"
    if layer.has_sinks_or_softcap and has_offset:
        return "an offset changes attention with sinks or capped logits; calibrate on this model"
    if layer.backend.splits_context:
        return "context parallelism attends to keys that are not in the cache; turn it off"
    return _hides_inputs(layer)


def may_ever_shape(layer: LayerFacts) -> bool:
    """Whether the model allows it, under some settings of the engine."""
    return not (layer.has_several_modules or layer.custom_attention)


def may_sample(layer: LayerFacts, *, is_attended: bool) -> bool:
    """Whether kvq writes this layer of the served model, and sees its Q beside its K and V."""
    is_plain = may_ever_shape(layer) and not _hides_inputs(layer)
    return layer.index is not None and is_plain and not to_writing(layer, is_attended=is_attended)


def to_attending(layer: LayerFacts) -> str | None:
    """Why kvq's attention would not compute what the layer's does."""
    if unwritten := _to_any_write(layer):
        return unwritten
    if layer.custom_attention == SPARSE_MLA:
        return f"{SPARSE_MLA} stays with the engine"
    if layer.has_several_modules:
        return "several layers attend to its cache"
    if layer.attention_unsupported_reason:
        return layer.attention_unsupported_reason
    if layer.backend.splits_context:
        return "context parallelism splits its keys between ranks"
    if hidden := _hides_inputs(layer):
        return hidden
    if layer.extra_mask:
        return f"it attends with {layer.extra_mask}"
    if layer.is_mla:
        return _to_attending_a_latent(layer)
    for size in layer.head_sizes:
        if size > MAX_HEAD_SIZE or size % PACK:
            return f"its head size, {size}, is not a multiple of {PACK} up to {MAX_HEAD_SIZE}"
    return None


def _to_attending_a_latent(layer: LayerFacts) -> str | None:
    width, latent = layer.head_sizes
    if latent not in LATENT_SIZES:
        return f"its latent has {latent} channels, and not 256 or 512"
    if not 0 < width - latent <= MAX_ROPE_SIZE or width % PACK:
        return f"its rotary part has {width - latent} channels, and not 8, 16 and so on up to 64"
    return "it has a sliding window over a latent" if layer.sliding_window else None


def to_format(worker: WorkerFacts, layer: LayerFacts, layers: Sequence[LayerFacts]) -> str | None:
    """Where the engine has no kernel for the format, kvq must do everything in the layer."""
    if layer.format is None or layer.format.is_native:
        return None
    if layer.is_mla:
        return FEW_BITS_FOR_MLA
    if layer.index is None:
        return "it is a draft model's, which needs a cache dtype of its own"
    if worker.attention == "stock":
        return "KVQ_ATTENTION is stock, and only kvq's attention reads this format"
    return layer.layout_unsupported_reason or to_attending(layer) or fp8_reason(layer, layers)


def fp8_reason(layer: LayerFacts, layers: Sequence[LayerFacts]) -> str | None:
    """Why this layer of the served model gets FP8, where it was asked to have an added format."""
    if layer.format is None or layer.format.is_native or layer.index is None or layer.is_mla:
        return None
    if len(set(layer.head_sizes)) > 1:
        return "its K and V have heads of different sizes"
    if layer.shares_with or any(one.shares_with == layer.name for one in layers):
        return "several layers attend to its cache"
    if layer.extra_mask or layer.custom_attention:
        return to_attending(layer)
    return layer.format.head_size_problem(layer.head_size)


def cannot_have_format(layer_name: str, format: CacheFormat, cause: str) -> str:
    return f"{layer_name} cannot have a {format.name} cache: {cause}; use an FP8 cache"


def needs_profile(format: CacheFormat) -> str:
    return (
        f"a {format.name} cache needs a profile that was fitted for it: set KVQ_PROFILE=auto, or "
        f"make one with `kvq calibrate --cache {format.name}`"
    )


def to_shaping_a_call(
    *, writes_cache: bool, options: Iterable[str], has_offset: bool
) -> str | None:
    """What only a call of the layer shows. `options` names its arguments beyond Q, K and V."""
    if not writes_cache:
        return "the model writes its cache itself"
    extra = [name for name in options if name != "sinks" or has_offset]
    return f"the model attends with {extra[0]}" if extra else None


def to_attending_a_call(
    *, writes_cache: bool, rounds_query: bool, options: Iterable[str], has_offset: bool
) -> str | None:
    """The engine's kernel then takes this call."""
    if rounds_query:
        return "the model rounds Q itself"
    return to_shaping_a_call(writes_cache=writes_cache, options=options, has_offset=has_offset)


def to_drafting(*, reads_served_cache: bool, has_profile_scales: bool) -> str | None:
    if reads_served_cache and has_profile_scales:
        return (
            "KVQ_PROFILE: the draft model reads the same cache without its scales; "
            "unset KVQ_PROFILE, or turn off speculative decoding"
        )
    return None


def without_remedy(cause: str) -> str:
    return cause.partition("; ")[0]


def own_write(backend: str) -> str:
    return f"{backend} writes the cache without calling kvq"


def cannot_shape(layer_name: str, cause: str) -> InputError:
    return InputError(f"cannot shape {layer_name}: {cause}; {SCALES_ONLY}")


def cannot_shape_a_call(layer_name: str, cause: str) -> RuntimeError:
    """Raised inside the engine's forward pass, where nothing else names kvq."""
    return RuntimeError(f"kvq {cannot_shape(layer_name, cause)}")


def _hides_inputs(layer: LayerFacts) -> str | None:
    """Why Q, K and V might not reach kvq as the model made them."""
    if layer.shaping_unsupported_reason:
        return layer.shaping_unsupported_reason
    if layer.fusing_pass:
        return f"the {layer.fusing_pass} pass writes the cache without calling kvq; turn it off"
    if layer.custom_attention:
        return f"{layer.custom_attention} attends in a way of its own"
    if layer.model_rounds_query:
        return "the model rounds Q itself"
    return None
