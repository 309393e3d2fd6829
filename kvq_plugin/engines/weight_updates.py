"""Probes the profile again whenever an engine has loaded other weights."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from kvq_plugin.engines.settings import is_probe_on
from kvq_plugin.runtime.announcement import warn_while
from kvq_plugin.runtime.worker import WorkerRuntime

if TYPE_CHECKING:
    from kvq_plugin.engines.live.model import LiveModel


def probe_update(
    runtime: WorkerRuntime,
    live: Callable[[], "LiveModel"],
    unsupported_reason: Callable[[], str | None],
) -> None:
    """Sets `runtime.harm`, under which the adapter serves no request. Every rank must come here."""
    runtime.watch_clipping()
    if not (runtime.profile and runtime.uses_profile and is_probe_on()):
        return
    from kvq_plugin.engines.live import probing

    runtime.harm = runtime.state.probe_distance = None
    try:
        if not (cause := unsupported_reason()):
            probing.record(probing.probe(runtime.profile, live()), runtime)
            return
    except Exception as error:  # A model can fail in any way, and the update itself has worked.
        runtime.logger.exception("kvq's probe failed.")
        cause = f"the probe failed ({error})"
    warning = (
        f"The new weights were not probed against the profile, because {cause}. "
        "Watch the live error and the clipping."
    )
    warn_while(runtime.state, runtime.logger, probing.SUBJECT, warning)
