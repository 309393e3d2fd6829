"""`kvq serve`."""

import os
from enum import Enum
from pathlib import Path
from typing import Annotated

import typer

from kvq_plugin.cli.output import warn
from kvq_plugin.engines import flags, settings
from kvq_plugin.engines.sglang import launch as sglang
from kvq_plugin.engines.vllm import launch as vllm

CONTEXT = {"allow_extra_args": True, "ignore_unknown_options": True}


class Engine(str, Enum):
    VLLM = "vllm"
    SGLANG = "sglang"


def serve(
    arguments: Annotated[
        list[str],
        typer.Argument(
            metavar="MODEL [ENGINE FLAGS]...", help="The engine gets all that kvq does not know."
        ),
    ],
    engine: Annotated[
        Engine, typer.Option(case_sensitive=False, help="The server to run.")
    ] = Engine.VLLM,
    profile: Annotated[Path | None, typer.Option(help="The same as setting KVQ_PROFILE.")] = None,
) -> None:
    """Run an engine's server with the FP8 cache and kvq's endpoint. The page is at /kvq."""
    from kvq_plugin.profile.load import load_profile

    launch = vllm if engine is Engine.VLLM else sglang
    environment = {**os.environ, **launch.environment()}
    if profile := profile or settings.profile_path():
        load_profile(profile)  # A bad one should not cost the user an engine start.
        environment["KVQ_PROFILE"] = str(profile.expanduser().absolute())
    command = launch.command(arguments)
    for path in flags.unread_configs(arguments):
        warn(f"the engine ignores --config={path}; write --config {path}")
    os.execve(command[0], command, environment)
