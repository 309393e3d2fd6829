"""Follows an SGLang scheduler process through its start-up, and answers the server's requests."""

import functools
from collections.abc import Callable
from pkgutil import resolve_name
from typing import Any

import sglang
import torch
from sglang.srt.distributed.communication_op import control_request_all_gather_object
from sglang.srt.managers.io_struct import GetInternalStateReqOutput
from sglang.srt.runtime_context import get_model, get_parallel

from kvq_plugin.engines.settings import REMEDY, draft_profile_path, peers_profile, profile_path
from kvq_plugin.engines.sglang import REPORT_REQUEST, RESET_REQUEST, TESTED_VERSIONS, hooks
from kvq_plugin.engines.sglang.peers import has_peers
from kvq_plugin.engines.startup import Startup
from kvq_plugin.engines.transfer import require_agreed_profile
from kvq_plugin.formats import kvq4
from kvq_plugin.formats.fp8 import FORMATS
from kvq_plugin.runtime.announcement import NO_DRAFT, announce, announce_draft, warn
from kvq_plugin.runtime.facts import WorkerFacts
from kvq_plugin.runtime.readers import Readers
from kvq_plugin.runtime.worker import WorkerRuntime
from kvq_plugin.runtime.worker_report import WorkerState

_runtime: WorkerRuntime | None = None
_served_pool: Any = None


def start(stock: Callable[[Any], None], runner: Any) -> None:
    """The weights and the pool exist by now, and no graph has been captured."""
    global _runtime, _served_pool
    stock(runner)
    has_fp8 = runner.kv_cache_dtype in FORMATS
    is_kvq4 = runner.kv_cache_dtype_str == kvq4.NAME
    if problem := hooks.problem(hooks.HOOKS + hooks.KVQ4 * is_kvq4):
        if has_fp8 or peers_profile():
            raise RuntimeError(f"kvq cannot write this SGLang's cache: {problem}. {REMEDY}")
        return
    from kvq_plugin.engines.sglang import modes, survey  # They need all that the hooks confirm.

    if runner.is_draft_worker:
        _start_draft(runner)
        return
    worker = survey.worker_facts(runner, runner.req_to_token_pool.req_to_token.shape[0] - 1)
    _served_pool = runner.token_to_kv_pool
    runtime = _runtime = WorkerRuntime(
        engine=worker.engine,
        engine_version=sglang.__version__,
        model_name=runner.model_config.model_path,
        model_config=worker.config,
        profile_path=profile_path(),
        model_revision=get_model().revision,
    )
    if draft_profile_path() and runner.spec_algorithm.is_none():
        warn(runtime.state, hooks.logger, NO_DRAFT)
    unrun_because = modes.unrun_because(runner)
    startup = Startup(runtime, hooks.logger, has_fp8=has_fp8, unrun_because=unrun_because)
    startup.run(
        lambda: get_parallel().world_group,
        lambda: resolve_name(f"{__package__}.live:SglangModel")(runner, worker),
        lambda: _attach(runtime, runner, worker, knows_model=startup.knows_model),
    )


def _attach(runtime: WorkerRuntime, runner: Any, worker: WorkerFacts, *, knows_model: bool) -> None:
    from kvq_plugin.engines.sglang import survey

    parallel, has_fp8 = get_parallel(), worker.has_fp8
    replicas = parallel.num_dp_ranks // parallel.attn_dp_size
    runtime.attach(
        worker,
        survey.cached_layers(runner) if has_fp8 else [],
        torch.device(runner.device),
        workers=parallel.tp_size * parallel.pp_size * replicas,
        replica=f"{parallel.dp_rank or 0}/{parallel.attn_dp_rank}",
    )
    announce(
        runtime.state, hooks.logger, has_fp8=has_fp8, tested=TESTED_VERSIONS, is_probed=knows_model
    )
    if runtime.readers:
        _start_attending(runner, runtime.readers, runtime.state)
    if has_peers(runner.server_args):
        require_agreed_profile(runtime, hooks.logger, has_fp8=has_fp8)


def _start_attending(runner: Any, readers: Readers, state: WorkerState) -> None:
    from kvq_plugin.engines.sglang import flash_attn, window

    @functools.cache
    def report(cause: str) -> None:
        warn(state, hooks.logger, f"kvq leaves some steps to SGLang's kernel: {cause}.")

    window.follow(runner, readers, state)
    flash_attn.take_over(report)


def _start_draft(runner: Any) -> None:
    from kvq_plugin.engines.sglang import survey

    if _runtime is None:
        return
    # A frozen-KV draft has a pool of its own, and swaps the served one in for each step.
    is_frozen = hasattr(runner.model, "bind_frozen_kv_context")
    reads_served_cache = is_frozen or runner.token_to_kv_pool is _served_pool
    _runtime.admit_draft(reads_served_cache=reads_served_cache)
    if (path := draft_profile_path()) is None:
        return
    if reads_served_cache or runner.kv_cache_dtype not in FORMATS:
        warn(_runtime.state, hooks.logger, NO_DRAFT)
        return
    draft = survey.worker_facts(runner, 1)
    _runtime.attach_draft(draft, survey.cached_layers(runner), torch.device(runner.device), path)
    announce_draft(_runtime.state, hooks.logger)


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
