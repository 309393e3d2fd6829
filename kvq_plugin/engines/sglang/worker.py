"""Follows an SGLang scheduler process through its start-up, and answers the server's requests."""

from collections.abc import Callable
from pkgutil import resolve_name
from typing import Any

import sglang
import torch
from sglang.srt.distributed.communication_op import control_request_all_gather_object
from sglang.srt.managers.io_struct import GetInternalStateReqOutput
from sglang.srt.runtime_context import get_model, get_parallel

from kvq_plugin.engines.settings import (
    REMEDY,
    draft_profile_path,
    is_profile_required,
    peers_profile,
    profile_path,
)
from kvq_plugin.engines.sglang import REPORT_REQUEST, RESET_REQUEST, TESTED_VERSIONS, patches
from kvq_plugin.engines.sglang.peers import has_peers
from kvq_plugin.engines.startup import StartFacts, Startup
from kvq_plugin.engines.transfer import require_agreed_profile
from kvq_plugin.errors import InputError
from kvq_plugin.formats.fp8 import FORMATS
from kvq_plugin.formats.registry import ADDED
from kvq_plugin.runtime.announcement import NO_DRAFT, announce, announce_draft
from kvq_plugin.runtime.facts import WorkerFacts
from kvq_plugin.runtime.worker import WorkerRuntime

runtime: WorkerRuntime | None = None
has_run_since_flush = False
_served_pool: Any = None
_before_attending: list[Callable[[Any], None]] = []  # Each takes the step.

# What is lost with each of these features. The others give their reason layer by layer.
_LOSSES = {
    patches.PROFILE: "takes no profile",
    patches.ENDPOINT: "has no endpoint",
    patches.WEIGHT_UPDATES: "does not probe weight updates",
}


def start(stock: Callable[[Any], None], runner: Any) -> None:
    """The weights and the pool exist by now, and no graph has been captured."""
    global runtime, _served_pool
    stock(runner)
    has_quantized_cache = runner.kv_cache_dtype in FORMATS
    if runner.kv_cache_dtype_str in ADDED and (problem := patches.problem(patches.ADDED_FORMATS)):
        raise InputError(
            f"kvq cannot make a {runner.kv_cache_dtype_str} cache: {problem}. {REMEDY}"
        )
    needs_profile = runner.kv_cache_dtype_str in ADDED
    is_required = (
        needs_profile or peers_profile() or (has_quantized_cache and is_profile_required())
    )
    try:
        from kvq_plugin.engines.sglang import modes, survey

        problem = patches.problem(patches.START)
    except ImportError as error:
        problem = f"SGLang has changed ({error})"
    if is_required and (cause := problem or patches.problem(patches.PROFILE)):
        raise InputError(f"kvq cannot apply a profile: {cause}. {REMEDY}")
    if problem:
        patches.logger.error("kvq at most writes the cache, because %s. %s", problem, REMEDY)
        return
    if runner.is_draft_worker:
        _start_draft(runner)
        return
    worker = survey.worker_facts(runner)
    _served_pool = runner.token_to_kv_pool
    own = runtime = WorkerRuntime(
        engine=worker.engine,
        engine_version=sglang.__version__,
        logger=patches.logger,
        model_name=runner.model_config.model_path,
        model_config=worker.config,
        profile_path=profile_path(),
        model_revision=get_model().revision,
    )
    for feature, loss in _LOSSES.items():
        if has_quantized_cache and (cause := patches.problem(feature)):
            own.warn(f"kvq {loss}, because {cause}. {REMEDY}")
    if draft_profile_path() and runner.spec_algorithm.is_none():
        own.warn(NO_DRAFT)
    facts = StartFacts(
        has_quantized_cache=has_quantized_cache,
        needs_profile=needs_profile,
        has_dummy_weights=runner.server_args.load_format == "dummy",
        has_peers=has_peers(runner.server_args),
        fit_unsupported_reason=modes.fit_unsupported_reason(runner),
        refit_unsupported_reason=patches.problem(patches.REFITS)
        or modes.refit_unsupported_reason(runner),
        default_unsupported_reason=modes.default_unsupported_reason(runner),
    )
    startup = Startup(own, facts)
    startup.run(
        lambda: get_parallel().world_group,
        lambda: resolve_name(f"{__package__}.live:SglangModel")(runner),
        lambda: _attach(own, runner, worker, knows_model=startup.knows_model),
    )
    if _before_attending and not own.attention:  # It has failed its self-test.
        resolve_name(f"{__package__}.steps").current = None


def forward(
    stock: Callable[..., Any], runner: Any, forward_batch: Any, *args: Any, **kw: Any
) -> Any:
    global has_run_since_flush
    has_run_since_flush = True
    if runtime and not runner.is_draft_worker:
        runtime.before_step()
        for prepare in _before_attending if runtime.attention else ():
            prepare(forward_batch)
    return stock(runner, forward_batch, *args, **kw)


def _attach(runtime: WorkerRuntime, runner: Any, worker: WorkerFacts, *, knows_model: bool) -> None:
    from kvq_plugin.engines.sglang import modes, steps, survey, trees, window

    parallel, has_quantized_cache = get_parallel(), worker.has_quantized_cache
    replicas = parallel.num_dp_ranks // parallel.attn_dp_size
    runtime.attach(
        worker,
        survey.cached_layers(runner) if has_quantized_cache else [],
        torch.device(runner.device),
        workers=parallel.tp_size * parallel.pp_size * replicas,
        replica=f"{parallel.dp_rank or 0}/{parallel.attn_dp_rank}",
    )
    announce(
        runtime.state,
        patches.logger,
        has_quantized_cache=has_quantized_cache,
        tested=TESTED_VERSIONS,
        is_probed=knows_model,
    )
    if memory := runtime.attention:
        drafts = trees.DraftTrees(runner, worker, memory) if worker.drafts_trees else None
        steps.current = steps.Steps(runner, drafts)
        _before_attending[:] = [window.follow(runner, memory, runtime.state), steps.current.begin]
        patches.install_late(modes.backend_hooks(survey.backend_names(runner)))
    if has_peers(runner.server_args):
        require_agreed_profile(runtime, has_quantized_cache=has_quantized_cache)


def _start_draft(runner: Any) -> None:
    from kvq_plugin.engines.sglang import survey

    if runtime is None:
        return
    # A frozen-KV draft has a pool of its own, and swaps the served one in for each step.
    is_frozen = hasattr(runner.model, "bind_frozen_kv_context")
    reads_served_cache = is_frozen or runner.token_to_kv_pool is _served_pool
    runtime.admit_draft(reads_served_cache=reads_served_cache)
    if (path := draft_profile_path()) is None:
        return
    if reads_served_cache or runner.kv_cache_dtype not in FORMATS:
        runtime.warn(NO_DRAFT)
        return
    draft = survey.worker_facts(runner, 1)
    runtime.attach_draft(draft, survey.cached_layers(runner), torch.device(runner.device), path)
    announce_draft(runtime.state, patches.logger)


def capture_graphs(stock: Callable[[Any], None], scheduler: Any) -> None:
    stock(scheduler)
    if runtime:
        runtime.discard_counts()


def answer(stock: Callable[[Any, Any], Any], scheduler: Any, recv_req: Any) -> Any:
    """kvq's requests travel as requests for the internal state, marked by their id."""
    if runtime is None or recv_req.rid not in (REPORT_REQUEST, RESET_REQUEST):
        return stock(scheduler, recv_req)
    parallel = get_parallel()
    if recv_req.rid == RESET_REQUEST:
        if parallel.num_dp_ranks == 1:  # The warm-up need not reach every replica.
            runtime.require_shaping_in_force()
        runtime.start_counting()
    rank = f"{runtime.state.replica}/{parallel.pp_rank}/{parallel.tp_rank}"
    reports = control_request_all_gather_object((rank, runtime.report()))
    return GetInternalStateReqOutput(internal_state={"kvq": dict(reports)})
