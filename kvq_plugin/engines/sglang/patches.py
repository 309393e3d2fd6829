"""Every method of SGLang that kvq wraps, by the feature that needs it.

SGLang only logs a hook that fails to apply. So kvq compares every target's parameters first, and
confirms in each worker that its hooks took. A feature with a missing or changed method is turned
off, with that reason. No version is compared.
"""

import functools
import inspect
import logging
import pkgutil
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any

from kvq_plugin.engines.patch import Patch, wrapped
from kvq_plugin.engines.settings import (
    DISABLED_PEER,
    REMEDY,
    is_profile_required,
)
from kvq_plugin.formats.registry import ADDED

logger = logging.getLogger("sglang.kvq")

_MHA = "self layer loc_info cache_k cache_v k_scale v_scale layer_id_override dcp_kv_mask"
_ATTEND = "self q k v layer forward_batch save_kv_cache"
_MLA = "mem_cache.memory_pool.MLATokenToKVPool"
_SIZER = "mem_cache.kv_cache_configurator.KVCacheConfigurator"
_NATIVE = "layers.attention.torch_native_backend.TorchNativeAttnBackend"
_BACKENDS = {
    "fa3": "layers.attention.flashattention_backend.FlashAttentionBackend",
    "fa4": "layers.attention.flashattention_backend.FlashAttentionBackend",
    "flashinfer": "layers.attention.flashinfer_backend.FlashInferAttnBackend",
    "triton": "layers.attention.triton_backend.TritonAttnBackend",
    "trtllm_mha": "layers.attention.trtllm_mha_backend.TRTLLMHAAttnBackend",
}
_RUNNER = "model_executor.model_runner.ModelRunner"
_SCHEDULER = "managers.scheduler.Scheduler"
_UPDATER = "managers.scheduler_components.weight_updater.SchedulerWeightUpdaterManager"


@dataclass(frozen=True)
class Hook(Patch):
    """Its target is in `sglang.srt`."""

    handler: str  # It takes the stock function, and then its arguments.
    # Its target's import needs SGLang's CUDA kernels, so only a worker that uses it wraps it.
    is_late: bool = False

    @property
    def path(self) -> str:
        return f"sglang.srt.{self.target}"

    def change(self) -> str | None:
        cause = self.problem(lambda _: pkgutil.resolve_name(self.path))
        return cause and f"SGLang's {cause}"

    def resolve(self) -> Callable[..., Any]:
        """The handler. Arguments that are newer than it go straight to the stock function."""
        handler: Callable[..., Any] = pkgutil.resolve_name(f"{__package__}.{self.handler}")
        found = inspect.signature(pkgutil.resolve_name(self.path)).parameters
        new = [name for name in found if name not in self.known]
        if not new or inspect.getfullargspec(handler).varkw:
            return handler

        def with_new_arguments(stock: Callable[..., Any], *args: Any, **options: Any) -> Any:
            options |= dict(zip(new, args[len(self.known) :], strict=False))
            given = {name: options.pop(name) for name in new if name in options}
            used = {name: one for name, one in given.items() if one is not found[name].default}
            stock = functools.partial(stock, **used) if used else stock
            return handler(stock, *args[: len(self.known)], **options)

        return with_new_arguments


START = (
    Hook(f"{_RUNNER}.init_attention_backends", "self", "applies the plan", "worker:start"),
    Hook(f"{_SCHEDULER}.init_model_worker", "self", "discards counts", "worker:capture_graphs"),
    Hook(f"{_RUNNER}.forward", "self forward_batch ...", "leases, clipping", "worker:forward"),
)
WRITE = (
    Hook(
        "mem_cache.memory_pool.MHATokenToKVPool.set_kv_buffer", _MHA, "writes", "writer:write_mha"
    ),
    Hook("mem_cache.kv.layout.mha.MHAView.set_kv_buffer", _MHA, "writes", "writer:write_mha"),
    Hook(
        f"{_MLA}.set_mla_kv_buffer",
        "self layer loc_info cache_k_nope cache_k_rope layer_id_override",
        "writes a latent and its rotary part",
        "writer:write_mla_parts",
    ),
    Hook(
        f"{_MLA}.set_kv_buffer",
        "self layer loc_info cache_k cache_v layer_id_override",
        "writes a whole latent",
        "writer:write_mla_rows",
    ),
)
PROFILE = (
    Hook(
        "layers.radix_attention.RadixAttention.forward",
        "self q k v forward_batch save_kv_cache key_value_num_tokens positions",
        "shapes Q and K, and samples the live error",
        "radix_attention:forward",
    ),
    Hook(f"{_NATIVE}.forward_extend", _ATTEND, "applies the scales", "torch_native:attend"),
    Hook(f"{_NATIVE}.forward_decode", _ATTEND, "applies the scales", "torch_native:attend"),
)
ENDPOINT = (
    Hook(f"{_SCHEDULER}.get_internal_state", "self recv_req", "reports", "worker:answer"),
    Hook("entrypoints.http_server.set_global_state", "global_state", "routes", "endpoint:mount"),
    Hook(
        "entrypoints.http_server._wait_and_warmup",
        "server_args launch_callback execute_warmup_func post_warmup_callback",
        "discards the warm-up's counts",
        "endpoint:warm_up",
    ),
)
WEIGHT_UPDATES = (
    *(
        Hook(f"{_UPDATER}.{name}", "self recv_req", "probes", "weight_updates:update")
        # Updates from tensors, from other ranks and from plugins end with the last.
        for name in ("update_weights_from_disk", "update_weights_from_ipc", "end_weight_update")
    ),
    Hook(
        f"{_UPDATER}.resume_memory_occupation",
        "self recv_req",
        "probes what was updated while the cache had no memory",
        "weight_updates:resume",
    ),
    Hook(
        f"{_SCHEDULER}.handle_generate_request",
        "self recv_req mm_input_error",
        "refuses requests while the profile harms the weights",
        "weight_updates:admit",
    ),
)
REFITS = (
    Hook(
        f"{_SCHEDULER}.flush_cache",
        "self ...",
        "a refit may be waiting for this",
        "weight_updates:flush",
    ),
)
WINDOW = (
    Hook(
        f"{_SIZER}._profile_available_bytes",
        "self pre_model_load_memory",
        "leaves room for the windows",
        "window:leave_room",
    ),
    Hook(
        "model_executor.forward_batch_info.ForwardBatch.init_new",
        "batch ...",
        "tells a step's requests, to lease each a window",
        "window:name_requests",
    ),
)
ATTENTION = (
    *WINDOW,
    Hook(
        "model_executor.runner.decode_cuda_graph_runner.DecodeCudaGraphRunner"
        "._run_in_graph_metadata_prep",
        "self attn_backend forward_batch",
        "describes a captured step before the scheduler may change its table",
        "steps:describe_in_graph",
    ),
    Hook(
        "layers.attention.base_attn_backend.AttentionBackend.resolve_prefill_shared_read_ends",
        "self forward_batch ...",
        "keeps the scheduler from its table during a prefill",
        "steps:read_until_the_end",
    ),
)
TREES = (
    Hook(
        "speculative.spec_utils.move_accept_tokens_to_target_kvcache",
        "batch accept_index ...",
        "moves the accepted drafts in the windows too",
        "steps:keep_accepted",
    ),
)
# By the backend's name.
ATTENDING = {
    name: tuple(
        Hook(f"{backend}.{method}", _ATTEND, "attends", "attention:forward", is_late=True)
        for method in ("forward_extend", "forward_decode")
    )
    for name, backend in _BACKENDS.items()
}
LATENT_BACKENDS = ("fa3", "triton")
LATENT = (
    Hook(
        "models.deepseek_common.attention_forward_methods.forward_mha.DeepseekMHAForwardMixin"
        "._get_mla_kv_buffer",
        "self ...",
        "undoes a cached row's scale and shaping, for prefill",
        "latent:read",
        is_late=True,
    ),
)
ADDED_FORMATS = (
    *WINDOW,
    Hook(
        "mem_cache.kv_cache_dtype.configure_kv_cache_dtype",
        "server_args_kv_cache_dtype is_draft_worker ...",
        "gives the cache's bytes a dtype",
        "formats:choose_dtype",
    ),
    Hook(
        "model_executor.pool_configurator.create_memory_pool_configurator",
        "kvc",
        "counts the format's bytes",
        "formats:size_pools",
    ),
    Hook(
        f"{_SIZER}.configure", "self pre_model_load_memory", "builds pools", "formats:build_pools"
    ),
    Hook(
        f"{_SIZER}.resolve_max_num_reqs",
        "self token_capacity",
        "runs no more requests than there are windows",
        "window:limit_requests",
    ),
    Hook(
        "mem_cache.memory_pool.MHATokenToKVPool.__init__",
        "self size page_size dtype head_num head_dim layer_num device enable_memory_saver "
        "v_head_dim swa_head_num swa_head_dim swa_v_head_dim ...",
        "makes V's buffer hold the vector scales",
        "formats:build_pool",
    ),
    Hook(
        "disaggregation.common.conn.CommonKVManager.try_ensure_parallel_info",
        "self bootstrap_addr",
        "refuses a peer that splits the heads in another way",
        "formats:require_same_ranks",
    ),
)
_INSTALLED = (
    START,
    WRITE,
    PROFILE,
    ENDPOINT,
    WEIGHT_UPDATES,
    REFITS,
    ATTENTION,
    TREES,
    ADDED_FORMATS,
)

_changed: dict[Hook, str] = {}


def install() -> None:
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    handlers = {}
    for hook in {hook: None for feature in _INSTALLED for hook in feature}:
        try:
            if change := hook.change():
                _changed[hook] = change
            else:
                handlers[hook] = hook.resolve()
        except Exception as error:  # An import can fail in any way.
            _changed[hook] = f"SGLang has changed what kvq needs for {hook.target} ({error})"
    if change := _first_change(START):
        message = f"kvq cannot work with this SGLang: {change}. {REMEDY}"
        if is_profile_required():
            raise SystemExit(message)
        logger.error("%s SGLang keeps its own write.", message)
        return
    usable = (feature for feature in _INSTALLED if not _first_change(feature))
    for hook in {hook: None for feature in usable for hook in feature}:
        HookRegistry.register(hook.path, handlers[hook], HookType.AROUND)
    if change := _first_change(ADDED_FORMATS):  # SGLang then refuses the name.
        logger.warning("%s is not available, because %s. %s", ", ".join(ADDED), change, REMEDY)
    else:
        from sglang.srt.arg_groups.choices import add_kv_cache_dtype_choices

        add_kv_cache_dtype_choices(list(ADDED))


@functools.cache
def install_late(hooks: frozenset[Hook]) -> None:
    """On the class, because adaptive speculation builds more backends later."""
    for hook in hooks:
        path, _, name = hook.path.rpartition(".")
        owner = pkgutil.resolve_name(path)
        setattr(owner, name, wrapped(getattr(owner, name), hook.resolve()))


def install_peer_check() -> None:
    """The only hook under KVQ_DISABLE, and only where KVQ_PEERS_PROFILE is set."""
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    hook = replace(START[0], handler="peers:refuse_peers")
    if hook.change():  # Without the hook, any engine could be a peer.
        raise SystemExit(f"kvq: {DISABLED_PEER}")
    HookRegistry.register(hook.path, hook.resolve(), HookType.AROUND)


def problem(feature: Collection[Hook]) -> str | None:
    """Why the feature is off."""
    from sglang.srt.plugins.hook_registry import HookRegistry

    applied = getattr(HookRegistry, "_patched", ())
    missing = (
        f"the hook on {hook.path} did not apply"
        for hook in feature
        if not hook.is_late and hook.path not in applied
    )
    wrapped_later = filter(None, (hook.change() for hook in feature if hook.is_late))
    return _first_change(feature) or next(missing, None) or next(wrapped_later, None)


def _first_change(feature: Collection[Hook]) -> str | None:
    return next((_changed[hook] for hook in feature if hook in _changed), None)
