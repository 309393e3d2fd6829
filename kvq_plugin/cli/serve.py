"""`kvq serve`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from kvq_plugin.cli import options
from kvq_plugin.cli.options import Engine
from kvq_plugin.cli.output import warn
from kvq_plugin.engines import flags, settings

CONTEXT = {"allow_extra_args": True, "ignore_unknown_options": True}
DraftProfile = Annotated[
    Path | None, typer.Option(help="The draft model's. The same as setting KVQ_DRAFT_PROFILE.")
]


def serve(
    arguments: options.ModelAndFlags,
    engine: Annotated[
        Engine, typer.Option(case_sensitive=False, help="The server to run.")
    ] = Engine.VLLM,
    profile: options.ServedProfile = None,
    draft_profile: DraftProfile = None,
) -> None:
    """Run an engine's server with a quantised cache and kvq's endpoint. The page is at /kvq."""
    environment, cache = environment_for(engine, arguments, profile, draft_profile)
    command = engine.launch.command(arguments, cache)
    os.execve(command[0], command, environment)


def environment_for(
    engine: Engine, arguments: list[str], profile: str | None, draft_profile: Path | None
) -> tuple[dict[str, str], str | None]:
    """The engine's variables, and the cache dtype that the profile needs, if it needs one."""
    from kvq_plugin.profile.load import load_profile
    from kvq_plugin.profile.locate import locate

    environment = {**os.environ, **engine.launch.environment()}
    paths = {"KVQ_DRAFT_PROFILE": draft_profile or settings.draft_profile_path()}
    if profile and profile.strip().lower() in (settings.AUTO, settings.NONE):
        environment["KVQ_PROFILE"] = profile
    else:
        paths["KVQ_PROFILE"] = Path(profile) if profile else settings.profile_path()
    models = {"KVQ_PROFILE": flags.model_of(flags.values_of(arguments))}
    caches = {}
    for variable, chosen in paths.items():
        if chosen:
            # A bad one should not cost the user an engine start.
            caches[variable] = load_profile(locate(chosen, *models.get(variable, ()))).recipe.cache
            # Workers on other nodes fetch a profile from the hub themselves.
            is_here = chosen.expanduser().exists()
            environment[variable] = str(chosen.expanduser().absolute() if is_here else chosen)
    for path in flags.unread_configs(arguments):
        warn(f"the engine ignores --config={path}; write --config {path}")
    return environment, caches.get("KVQ_PROFILE")
