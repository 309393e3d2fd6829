"""`kvq serve`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from kvq_plugin.engines import settings
from kvq_plugin.engines.vllm import launch

# Everything that kvq does not know goes to the engine.
CONTEXT = {"allow_extra_args": True, "ignore_unknown_options": True}


def serve(
    arguments: Annotated[
        list[str],
        typer.Argument(metavar="MODEL [ENGINE FLAGS]...", help="As for `vllm serve`."),
    ],
    profile: Annotated[Path | None, typer.Option(help="The same as setting KVQ_PROFILE.")] = None,
) -> None:
    """Run `vllm serve` with the FP8 cache and kvq's endpoint. The page is at /kvq."""
    from kvq_plugin.profile.load import load_profile

    environment = {**os.environ, **launch.environment()}
    if profile := profile or settings.profile_path():
        load_profile(profile)  # A bad one should not cost the user an engine start.
        environment["KVQ_PROFILE"] = str(profile.expanduser().absolute())
    command = launch.command(arguments)
    os.execve(command[0], command, environment)
