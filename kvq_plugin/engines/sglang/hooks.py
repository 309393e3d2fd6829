"""Where kvq hooks into SGLang, and the checks that those places are as it expects.

SGLang only logs a hook that fails to apply. So kvq compares every target's parameters first, and
confirms in each worker that all of its hooks took.
"""

import inspect
import logging
import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from kvq_plugin.engines.settings import (
    DISABLED_PEER,
    REMEDY,
    is_profile_auto,
    peers_profile,
    profile_path,
)
from kvq_plugin.formats import kvq4

logger = logging.getLogger("sglang.kvq")

_MHA = "self layer loc_info cache_k cache_v k_scale v_scale layer_id_override dcp_kv_mask"
_ATTEND = "self q k v layer forward_batch save_kv_cache"
_SIZER = "mem_cache.kv_cache_configurator.KVCacheConfigurator"
_NATIVE = "layers.attention.torch_native_backend.TorchNativeAttnBackend"


@dataclass(frozen=True)
class Hook:
    place: str
    parameters: str
    handler: str  # takes the original function, then its arguments

    @property
    def target(self) -> str:
        return f"sglang.srt.{self.place}"

    def resolve(self) -> Callable[..., Any]:
        """The handler, once the target is seen to be unchanged."""
        found = " ".join(inspect.signature(pkgutil.resolve_name(self.target)).parameters)
        if found != self.parameters:
            raise TypeError(f"it takes ({found})")
        handler: Callable[..., Any] = pkgutil.resolve_name(f"{__package__}.{self.handler}")
        return handler


# This one can stop a worker, so it alone is installed when another has changed.
START = Hook(
    "model_executor.model_runner.ModelRunner.init_attention_backends", "self", "worker:start"
)
HOOKS = (
    START,
    Hook("mem_cache.memory_pool.MHATokenToKVPool.set_kv_buffer", _MHA, "writer:write_mha"),
    Hook("mem_cache.kv.layout.mha.MHAView.set_kv_buffer", _MHA, "writer:write_mha"),
    Hook(
        "mem_cache.memory_pool.MLATokenToKVPool.set_mla_kv_buffer",
        "self layer loc_info cache_k_nope cache_k_rope layer_id_override",
        "writer:write_mla_parts",
    ),
    Hook(
        "mem_cache.memory_pool.MLATokenToKVPool.set_kv_buffer",
        "self layer loc_info cache_k cache_v layer_id_override",
        "writer:write_mla_rows",
    ),
    Hook(
        "layers.radix_attention.RadixAttention.forward",
        "self q k v forward_batch save_kv_cache key_value_num_tokens positions kwargs",
        "attention:forward",
    ),
    Hook(f"{_NATIVE}.forward_extend", _ATTEND, "torch_native:attend"),
    Hook(f"{_NATIVE}.forward_decode", _ATTEND, "torch_native:attend"),
    Hook("managers.scheduler.Scheduler.init_model_worker", "self", "worker:capture_graphs"),
    Hook("managers.scheduler.Scheduler.get_internal_state", "self recv_req", "worker:answer"),
    Hook("entrypoints.http_server.set_global_state", "global_state", "endpoint:mount"),
    Hook(
        "entrypoints.http_server._wait_and_warmup",
        "server_args launch_callback execute_warmup_func post_warmup_callback",
        "endpoint:warm_up",
    ),
)

# Only kvq's attention needs this one, so all else works without it.
SIZING = Hook(
    f"{_SIZER}._profile_available_bytes",
    "self pre_model_load_memory",
    "window:leave_room",
)

# And only a kvq4 cache needs these.
KVQ4 = (
    SIZING,
    Hook(
        "mem_cache.kv_cache_dtype.configure_kv_cache_dtype",
        "server_args_kv_cache_dtype quant_config model_dtype is_draft_worker is_dflash "
        "speculative_draft_attention_backend speculative_draft_kv_cache_dtype model_config",
        "kvq4:choose_dtype",
    ),
    Hook(
        "model_executor.pool_configurator.create_memory_pool_configurator", "kvc", "kvq4:size_pools"
    ),
    Hook(f"{_SIZER}.configure", "self pre_model_load_memory", "kvq4:build_pools"),
    Hook(f"{_SIZER}.resolve_max_num_reqs", "self token_capacity", "window:limit_requests"),
    Hook(
        "mem_cache.memory_pool.MHATokenToKVPool.__init__",
        "self size page_size dtype head_num head_dim layer_num device enable_memory_saver "
        "v_head_dim swa_head_num swa_head_dim swa_v_head_dim start_layer end_layer "
        "enable_alt_stream enable_kv_cache_copy kv_cache_layout quant_method post_capture_active "
        "allocation_label",
        "kvq4:build_pool",
    ),
)

_changed: dict[Hook, str] = {}


def install() -> None:
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    handlers = {}
    for hook in (*HOOKS, *KVQ4):
        try:
            handlers[hook] = hook.resolve()
        except Exception as error:  # An import can fail in any way.
            _changed[hook] = f"{hook.target} has changed ({error})"
    if START in _changed:
        message = f"kvq cannot work with this SGLang: {_changed[START]}. {REMEDY}"
        if profile_path() or is_profile_auto() or peers_profile():
            raise SystemExit(message)
        logger.error("%s SGLang keeps its own write.", message)
        return
    for hook in (START,) if _changed.keys() - set(KVQ4) else handlers:
        HookRegistry.register(hook.target, handlers[hook], HookType.AROUND)
    if not _changed:  # Otherwise SGLang refuses the name.
        from sglang.srt.arg_groups.choices import add_kv_cache_dtype_choices

        add_kv_cache_dtype_choices([kvq4.NAME])


def install_peer_check() -> None:
    """The only hook under KVQ_DISABLE, and only where KVQ_PEERS_PROFILE is set."""
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    try:
        handler = replace(START, handler="peers:refuse_peers").resolve()
    except Exception:  # Without the hook, any engine could be a peer.
        raise SystemExit(f"kvq: {DISABLED_PEER}") from None
    HookRegistry.register(START.target, handler, HookType.AROUND)


def problem(among: Sequence[Hook] = HOOKS) -> str | None:
    """The first hook that is not in force."""
    from sglang.srt.plugins.hook_registry import HookRegistry

    applied = getattr(HookRegistry, "_patched", ())
    changed = (_changed[hook] for hook in among if hook in _changed)
    missing = (
        f"the hook on {hook.target} did not apply" for hook in among if hook.target not in applied
    )
    return next(changed, None) or next(missing, None)
