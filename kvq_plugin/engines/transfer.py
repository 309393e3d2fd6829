"""KV transfer and outside cache stores move bytes, and compare no profiles."""

import os
from logging import Logger

from kvq_plugin.errors import InputError
from kvq_plugin.runtime.worker import WorkerRuntime

PEERS_VARIABLE = "KVQ_PEERS_PROFILE"
_DIGITS = 16


def require_agreed_profile(runtime: WorkerRuntime, logger: Logger) -> None:
    """Keys of another shaping are noise, so the operator must name the one that all peers have."""
    if runtime.state.profile:
        logger.warning("KV transfer does not compare scales: give every peer this profile.")
    if not (runtime.shaping_digest and any(layer.steps for layer in runtime.state.layers)):
        return
    digest = runtime.shaping_digest[:_DIGITS]
    if os.environ.get(PEERS_VARIABLE, "").strip().lower()[:_DIGITS] != digest:
        raise InputError(
            "KV transfer cannot tell whether a peer or a store holds keys of another profile. Give "
            f"all peers this one, empty any store, and set {PEERS_VARIABLE}={digest} on each"
        )
