"""Every method of vLLM that kvq wraps or calls, by the feature that needs it.

A feature with a missing or changed method is turned off, with that reason. No version is compared.
Backends and cache dtypes are not here, because vLLM has public registries for them.
"""

import functools
import pkgutil
from collections.abc import Callable
from typing import Any

from kvq_plugin.engines.patch import Patch, wrapped

_RUNNER, _V1 = "worker.model_runner", "vllm.v1"
CORE, _SCHEDULER = f"{_V1}.engine.core:EngineCore", f"{_V1}.core.sched.scheduler:Scheduler"
WORKER_INIT = f"{_V1}.worker.worker_base:WorkerBase.__init__"
BATCH_DEFAULTS = (
    "vllm.engine.arg_utils:EngineArgs._set_default_max_num_seqs_and_batched_tokens_args"
)

START = (
    Patch(WORKER_INIT, "self ...", "finds each worker, whatever its class"),
    Patch("worker.load_model", "...", "applies the plan once the layers exist"),
    Patch("worker.get_model", "", "tells the served layers from a draft's"),
)
COUNTING = (
    Patch("worker.compile_or_warm_up_model", "...", "discards the warm-up's counts"),
    Patch("worker.execute_model", "scheduler_output ...", "watches for heavy clipping"),
)
WEIGHT_UPDATES = (
    Patch("worker.reload_weights", "...", "applies and probes the profile again"),
    Patch("worker.finish_weight_update", "...", "the same, after a weight transfer"),
    Patch("worker.sleep", "...", "the probe waits while memory is given away"),
    Patch("worker.discard", "tags ...", "the same"),
    Patch("worker.wake_up", "tags ...", "restores the scales"),
    Patch(f"{_V1}.worker.gpu.model_runner:dispatch_cg_and_sync_dp", "...", "probes without graphs"),
)
REFITS = (
    Patch(f"{CORE}.collective_rpc", "self method ...", "any call may have changed the weights"),
    Patch(f"{CORE}.wake_up", "self ...", "a refit needs all the memory"),
    Patch(f"{CORE}.reset_prefix_cache", "self ...", "a refit may be waiting for this"),
    Patch(f"{CORE}.step", "self", "probes and refits before anything is scheduled"),
    Patch(f"{CORE}.step_with_batch_queue", "self", "the same, once no step is in flight"),
    Patch(f"{_SCHEDULER}.reset_prefix_cache", "self reset_running_requests", "preempts requests"),
    Patch(f"{_SCHEDULER}.reset_connector_cache", "self", "empties an offloaded cache"),
    Patch(f"{_SCHEDULER}.set_pause_state", "self pause_state", "lets the steps in flight end"),
    Patch(f"{_V1}.core.block_pool:BlockPool.get_usage", "self", "tells of requests"),
    Patch(f"{_V1}.core.block_pool:BlockHashToBlockMap.__len__", "self", "tells of prefixes"),
    Patch(
        f"{_V1}.worker.gpu.model_runner:GPUModelRunner.finish_requests",
        "self scheduler_output",
        "frees a slot",
    ),
)
# To fit, to probe and to test kvq's attention.
MODEL_RUNS = (
    Patch("worker.set_kv_cache_layout", "...", "the first point at which a cache can be built"),
    Patch("worker.execute_model", "scheduler_output", "runs a step"),
    Patch(f"{_RUNNER}.get_kv_cache_layer_configs", "", "sizes a small cache"),
    Patch(f"{_RUNNER}.initialize_kv_cache", "kv_cache_config is_profiling", "builds it"),
    Patch(f"{_RUNNER}.model_state.prepare_inputs", "...", "moves RoPE's positions"),
    Patch(f"{_V1}.worker.gpu.warmup:_warmup_block_counter", "model_runner", "counts blocks"),
    Patch(f"{_V1}.worker.gpu.cudagraph_utils:_teardown_profiling_state", "runner", "frees it"),
)
ATTENTION = (
    *MODEL_RUNS,
    Patch("worker.determine_available_memory", "...", "leaves room for the windows"),
    Patch("worker.initialize_from_config", "kv_cache_config ...", "allocates them"),
    Patch("worker._maybe_get_memory_pool_context", "tag", "puts them in the cache's pool"),
    Patch("worker.wake_up", "...", "empties them after sleep"),
    Patch(f"{_RUNNER}.req_states.add_request", "req_id ...", "a new request inherits no window"),
    Patch(f"{_RUNNER}.req_states.remove_request", "req_id ...", "frees its window"),
    Patch(f"{_RUNNER}.prepare_attn", "input_batch ...", "leases a window to each request"),
    Patch(
        f"{_V1}.attention.backend:AttentionMetadataBuilder.build",
        "self common_prefix_len common_attn_metadata",
        "describes the step",
    ),
)
ADMISSION = (
    Patch(BATCH_DEFAULTS, "self ...", "tells whether the operator chose how many requests run"),
    Patch(f"{CORE}._initialize_kv_caches", "self vllm_config", "limits them to the windows"),
)

# Of each backend's implementation.
WRITE = Patch("do_kv_cache_update", "self layer key value kv_cache slot_mapping", "kvq's write")
MLA_WRITE = Patch(
    "do_kv_cache_update",
    "self kv_c_normed k_pe kv_cache slot_mapping kv_cache_dtype k_scale skip_scale",
    "kvq's write of the latent",
)
FORWARD = Patch(
    "forward",
    "self layer query key value kv_cache attn_metadata output",
    "shapes Q and K, attends, and samples the live error",
)
MLA_DECODE = Patch("forward_mqa", "self q kv_c_and_k_pe_cache attn_metadata layer", "kvq's decode")
# Of an MLA layer itself.
MLA_FORWARD = Patch(
    "forward_impl",
    "self q k_c_normed k_pe kv_cache attn_metadata output",
    "shapes the rotary part, writes, fills the window, and samples the live error",
)


def problem(feature: tuple[Patch, ...], worker: Any) -> str | None:
    """Whichever worker and runner classes are in use."""
    find = functools.partial(_find, worker)
    return next((f"vLLM's {cause}" for one in feature if (cause := one.problem(find))), None)


def problem_in(stock_class: type, patch: Patch) -> str | None:
    cause = patch.problem(functools.partial(getattr, stock_class))
    return cause and f"vLLM's {stock_class.__name__}.{cause}"


def around(worker: Any, target: str, handler: Callable[..., Any]) -> None:
    """`handler` takes the stock method, and then its arguments. The target must be listed above."""
    features = (START, COUNTING, WEIGHT_UPDATES, REFITS, ATTENTION, ADMISSION)
    assert any(one.target == target for feature in features for one in feature)
    path, _, name = target.rpartition(".")
    owner = _find(worker, path)
    setattr(owner, name, wrapped(getattr(owner, name), handler))


def after(worker: Any, target: str, action: Callable[..., object]) -> None:
    """Run `action`, with the same arguments, after each call of the target."""

    def handler(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = stock(*args, **kwargs)
        action(*args, **kwargs)
        return result

    around(worker, target, handler)


def _find(worker: Any, target: str) -> Any:
    if ":" in target:
        return pkgutil.resolve_name(target)
    return functools.reduce(getattr, target.split(".")[1:], worker)
