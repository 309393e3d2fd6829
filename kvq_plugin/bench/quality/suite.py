"""Runs the caches that have no result yet, and reports all that have one."""

from collections.abc import Callable, Collection
from pathlib import Path

from kvq_plugin.bench.quality import runs
from kvq_plugin.bench.quality.caches import Cache
from kvq_plugin.bench.quality.figures import Quality, summarise
from kvq_plugin.bench.quality.plan import Plan
from kvq_plugin.bench.quality.process import run_cache
from kvq_plugin.errors import about_file


def run_suite(
    plan: Plan, caches: Collection[Cache], output: Path, on_progress: Callable[[str], None]
) -> Quality:
    settings = plan.settings
    with about_file(output):
        (output / runs.FOLDER).mkdir(exist_ok=True)
    for cache in caches:
        name, path = f"{cache.value} at {settings.length:,}", runs.path_of(output, settings, cache)
        # A failure is tried again: it may have come from a busy card.
        if (kept := runs.load(output, settings, cache)) and kept.measured:
            on_progress(f"{name}: kept from {path}")
            continue
        on_progress(f"{name}: running, with its log in {path.with_suffix('.log')}")
        run = run_cache(plan, cache, path.with_suffix(".log"))
        runs.save(run, output)
        on_progress(f"{name}: {run.failure or 'done'} ({run.seconds} s)")
    # Read last, since other commands may be filling the same folder.
    found = {cache: one for cache in Cache if (one := runs.load(output, settings, cache))}
    return summarise(plan, found)
