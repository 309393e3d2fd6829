"""Runs one cache in a process of its own, and turns any failure there into a reason."""

import tempfile
import traceback
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TypeVar

from kvq_plugin.bench.engine_process import started
from kvq_plugin.bench.quality import engine
from kvq_plugin.bench.quality.caches import SETUPS, Cache
from kvq_plugin.bench.quality.calibration import export_calibrated
from kvq_plugin.bench.quality.plan import Plan, trusts_remote_code
from kvq_plugin.bench.quality.runs import Run
from kvq_plugin.errors import one_line

T = TypeVar("T")


class _Failure(Exception):
    pass


def run_cache(plans: Sequence[Plan], cache: Cache, log: Path) -> list[Run]:
    """The plans differ only in length, so one engine serves them all."""
    settings, prompts = plans[0].settings, [plan.prompts for plan in plans]
    model, flags = settings.model, settings.engine_flags
    variables = {"KVQ_DISABLE": "1"}
    if SETUPS[cache].uses_kvq:
        # Where a fit fails, auto stops. The default would serve without a profile.
        variables = {"KVQ_DISABLE": "0", "KVQ_PROFILE": "auto"} | settings.variables
    try:
        with tempfile.TemporaryDirectory() as scratch:
            if cache is Cache.FP8_CALIBRATED:
                # Apart from the engine, which sizes its cache by the memory that is free.
                overlay, trust = Path(scratch, "calibrated"), trusts_remote_code(flags)
                _apart(partial(export_calibrated, model, overlay, trust_remote_code=trust), {}, log)
                model = str(overlay)
            job = partial(engine.measure, model, cache, settings.longest, flags, prompts)
            found = zip(plans, _apart(job, variables, log), strict=True)
    except _Failure as failure:
        return [Run(settings=plan.settings, cache=cache, failure=str(failure)) for plan in plans]
    return [Run(settings=plan.settings, cache=cache, measured=one) for plan, one in found]


def _apart(job: Callable[[], T], variables: Mapping[str, str], log: Path) -> T:
    with started(partial(partial, _attempt, job), variables, log) as call:
        try:
            outcome: T | Exception = call("__call__")
        except RuntimeError:
            last_lines = " ".join(log.read_text(errors="replace").splitlines()[-3:])
            raise _Failure(one_line(f"its process ended: {last_lines}")) from None
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def _attempt(job: Callable[[], T]) -> T | Exception:
    try:
        return job()
    except engine.FlagError as error:
        return error
    except Exception as error:  # An engine can fail in any way, and its errors may not pickle.
        traceback.print_exc()
        return _Failure(one_line(f"{type(error).__name__}: {error}"))
