"""Follows an SGLang scheduler process through its start-up, and answers the server's requests."""

from collections.abc import Callable
from typing import Any

import sglang
import torch
from sglang.srt.distributed.communication_op import control_request_all_gather_object
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.managers.io_struct import GetInternalStateReqOutput
from sglang.srt.runtime_context import get_parallel

from kvq_plugin.engines.settings import REMEDY, profile_path
from kvq_plugin.engines.sglang import REPORT_REQUEST, RESET_REQUEST, TESTED_VERSIONS, hooks
from kvq_plugin.engines.transfer import require_agreed_profile
from kvq_plugin.errors import InputError
from kvq_plugin.formats import FORMATS
from kvq_plugin.runtime.announcement import announce
from kvq_plugin.runtime.worker import WorkerRuntime

_runtime: WorkerRuntime | None = None
_served_pool: Any = None


def start(stock: Callable[[Any], None], runner: Any) -> None:
    """The weights and the pool exist by now, and no graph has been captured."""
    global _runtime, _served_pool
    stock(runner)
    has_fp8 = runner.kv_cache_dtype in FORMATS
    if problem := hooks.problem():
        if has_fp8:
            raise RuntimeError(f"kvq cannot write this SGLang's cache: {problem}. {REMEDY}")
        return
    if runner.is_draft_worker:
        if has_fp8 and profile_path() and runner.token_to_kv_pool is _served_pool:
            raise InputError("KVQ_PROFILE: the draft model reads the same cache without its scales")
        return

    config, parallel = runner.model_config, get_parallel()
    _served_pool = runner.token_to_kv_pool
    _runtime = WorkerRuntime(
        engine="SGLang",
        engine_version=sglang.__version__,
        model_name=config.model_path,
        model_config=config.hf_config.to_dict(),
        profile_path=profile_path(),
    )
    replicas = parallel.num_dp_ranks // parallel.attn_dp_size
    _runtime.attach(
        _layers(runner) if has_fp8 else [],
        torch.device(runner.device),
        workers=parallel.tp_size * parallel.pp_size * replicas,
        replica=f"{parallel.dp_rank or 0}/{parallel.attn_dp_rank}",
        max_model_len=config.context_len,
    )
    announce(_runtime.state, hooks.logger, has_fp8=has_fp8, tested=TESTED_VERSIONS)
    arguments = runner.server_args
    stores = (arguments.hicache_storage_backend, arguments.enable_lmcache, arguments.enable_flexkv)
    if arguments.disaggregation_mode != "null" or any(stores):
        require_agreed_profile(_runtime, hooks.logger)


def _layers(runner: Any) -> list[Any]:
    from kvq_plugin.engines.sglang.layer import SglangLayer

    by_id: dict[int, dict[str, Any]] = {}
    for name, module in runner.model.named_modules():
        if isinstance(module, RadixAttention):
            by_id.setdefault(module.layer_id, {})[name] = module
    return [
        SglangLayer(runner, next(iter(named)), list(named.values())) for named in by_id.values()
    ]


def capture_graphs(stock: Callable[[Any], None], scheduler: Any) -> None:
    stock(scheduler)
    if _runtime:
        _runtime.discard_counts()


def answer(stock: Callable[[Any, Any], Any], scheduler: Any, recv_req: Any) -> Any:
    """kvq's requests travel as requests for the internal state, marked by their id."""
    if _runtime is None or recv_req.rid not in (REPORT_REQUEST, RESET_REQUEST):
        return stock(scheduler, recv_req)
    parallel = get_parallel()
    if recv_req.rid == RESET_REQUEST:
        if parallel.num_dp_ranks == 1:  # The warm-up need not reach every replica.
            _runtime.require_shaping_in_force()
        _runtime.start_counting()
    rank = f"{_runtime.state.replica}/{parallel.pp_rank}/{parallel.tp_rank}"
    reports = control_request_all_gather_object((rank, _runtime.report()))
    return GetInternalStateReqOutput(internal_state={"kvq": dict(reports)})
