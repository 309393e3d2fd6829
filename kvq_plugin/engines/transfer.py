"""KV transfer and outside cache stores move bytes, and compare no profiles."""

from kvq_plugin.engines.settings import PEERS_VARIABLE, peers_profile
from kvq_plugin.errors import InputError
from kvq_plugin.runtime.profiles import peers_digest
from kvq_plugin.runtime.worker import WorkerRuntime


def require_agreed_profile(runtime: WorkerRuntime, *, has_quantized_cache: bool) -> None:
    profile = runtime.state.profile if has_quantized_cache else None
    sha256 = profile.sha256 if profile else None
    if warning := check_peers(sha256, is_shaped=bool(runtime.shaping_digest)):
        runtime.warn(warning)


def check_peers(sha256: str | None, *, is_shaped: bool) -> str | None:
    """Keys of another shaping are noise, so the operator must name the one that all peers have.

    `sha256` is of the profile in use. The result is a warning.
    """
    own = peers_digest(sha256) if sha256 else None
    agreed = peers_digest(peers_profile())
    if agreed and own is None:
        raise InputError(
            f"{PEERS_VARIABLE} says that the peers' caches hold profile {agreed}, but this engine "
            "uses none; give it that profile with KVQ_PROFILE and an FP8 cache, or unset "
            f"{PEERS_VARIABLE} on every peer"
        )
    if own is None:
        return None
    if agreed != own and (agreed or is_shaped):
        cause = (
            f"{PEERS_VARIABLE} names profile {agreed}, but this engine has {own}"
            if agreed
            else "KV transfer cannot tell whether a peer or a store holds keys of another profile"
        )
        raise InputError(
            f"{cause}. Give all peers the same one and empty any store; for this one, "
            f"set {PEERS_VARIABLE}={own} on each"
        )
    return None if agreed else "KV transfer does not compare scales: give every peer this profile."
