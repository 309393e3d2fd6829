"""Finds a live model's profile in the store, or the place for a new one."""

from contextlib import suppress
from typing import Any

from kvq_plugin.engines.live.model import LiveModel
from kvq_plugin.engines.settings import profile_store
from kvq_plugin.errors import InputError
from kvq_plugin.fit.absmax import SEQUENCE_TOKENS
from kvq_plugin.fit.recipes import REVISION
from kvq_plugin.fit.settings import Settings
from kvq_plugin.profile.fingerprint import fingerprint
from kvq_plugin.profile.identity import uses_mla
from kvq_plugin.profile.profile import Profile
from kvq_plugin.profile.rope import describe_rope
from kvq_plugin.profile.store import StoredProfile
from kvq_plugin.sources import text


def find(model: LiveModel, settings: Settings) -> tuple[StoredProfile, Profile | None]:
    """The first start's profile serves every context up to its own. A longer one gets another."""
    facts, store = facts_of(model, settings), profile_store()
    rope = describe_rope(model.config, model.context)
    for_any_context = StoredProfile(store, fingerprint(facts | {"rope": rope}))
    for_this_context = StoredProfile(store, key_in_context(model, facts, settings, SEQUENCE_TOKENS))

    # Release 83e801c also keyed by the batch size and the kernel. Peers may have agreed on those.
    sequence = min(model.longest_run or SEQUENCE_TOKENS, SEQUENCE_TOKENS)
    recipe = "absmax" if uses_mla(model.config) else settings.recipe
    for attention in dict.fromkeys(("kvq", settings.attention)):
        released = settings.model_copy(update={"attention": attention, "recipe": recipe})
        stored = StoredProfile(store, key_in_context(model, facts, released, sequence))
        if stored.path.exists():
            return stored, stored.find()

    if (profile := for_any_context.find()) is None:
        return for_any_context, None
    with suppress(InputError):
        profile.require_fit_for(model.config, model.context)
        return for_any_context, profile
    return for_this_context, for_this_context.find()


def facts_of(model: LiveModel, settings: Settings) -> dict[str, Any]:
    """The card, the parallelism and the batch sizes are left out: a profile serves at any."""
    return {
        **model.checkpoint.facts(),
        "config": model.config,
        "engine": model.worker.engine,
        "revision": REVISION,
        "settings": settings.model_dump(),
        "text": text.digest(text.CALIBRATION_TEXT),
    }


def key_in_context(
    model: LiveModel, facts: dict[str, Any], settings: Settings, sequence: int
) -> str:
    own = {"context": model.context, "settings": settings.model_dump(), "sequence": sequence}
    return fingerprint(facts | own)
