"""Runs the caches that have no result yet, and reports all that have one."""

import time
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from kvq_plugin.bench.quality import runs
from kvq_plugin.bench.quality.caches import Cache
from kvq_plugin.bench.quality.figures import Quality, summarise
from kvq_plugin.bench.quality.plan import Plan
from kvq_plugin.bench.quality.process import run_cache
from kvq_plugin.errors import about_file


def run_suite(
    plans: Sequence[Plan],
    caches: Collection[Cache],
    output: Path,
    on_progress: Callable[[str], None],
) -> list[Quality]:
    with about_file(output):
        (output / runs.FOLDER).mkdir(exist_ok=True)
    for cache in caches:
        if not (wanted := [plan for plan in plans if not _is_measured(plan, cache, output)]):
            on_progress(f"{cache.value}: kept from {output / runs.FOLDER}")
            continue
        log = runs.path_of(output, wanted[-1].settings, cache).with_suffix(".log")
        on_progress(f"{cache.value}: running, with its log in {log}")
        began = time.monotonic()
        for run in run_cache(wanted, cache, log):
            runs.save(run, output)
        on_progress(f"{cache.value}: {run.failure or 'done'} ({time.monotonic() - began:.0f} s)")
    # Read last, since other commands may be filling the same folder.
    return [summarise(plan, _stored(plan, output)) for plan in plans]


def _is_measured(plan: Plan, cache: Cache, output: Path) -> bool:
    """A failure is tried again: it may have come from a busy card."""
    kept = runs.load(output, plan.settings, cache)
    return bool(kept and kept.measured)


def _stored(plan: Plan, output: Path) -> dict[Cache, runs.Run]:
    return {cache: run for cache in Cache if (run := runs.load(output, plan.settings, cache))}
