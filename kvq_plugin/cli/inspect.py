"""`kvq inspect`."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from kvq_plugin.cli import options
from kvq_plugin.cli.output import print_table
from kvq_plugin.errors import one_line

_SCALES = ("k_scale", "v_scale", "q_scale")


def inspect(
    path: Annotated[
        Path, typer.Argument(help="A profile, a scales JSON, or a checkpoint's file or folder.")
    ],
    as_json: options.Json = False,
) -> None:
    """Show the KV cache scales, and any shaping steps, in a file or a checkpoint."""
    from kvq_plugin.profile.load import load_profile
    from kvq_plugin.runtime.profiles import describe, peers_digest, scales_as_lists

    profile = load_profile(path)
    layers = scales_as_lists(profile)
    steps = {index: profile.steps(index) for index in profile.shaping}
    info = describe(profile, path)
    if as_json:
        about = info.model_dump(exclude={"path"}) | {"peers_digest": peers_digest(info.sha256)}
        typer.echo(
            json.dumps({"format_version": 1, **about, "layers": layers, "steps": steps}, indent=2)
        )
        return
    typer.echo(f"Model   {_facts(profile.model)}\nRecipe  {_facts(profile.recipe)}")
    typer.echo(f"File    sha256={info.file_sha256 or '-'}\nNumbers sha256={info.sha256}")
    typer.echo(f"Peers   KVQ_PEERS_PROFILE={peers_digest(info.sha256)}")
    header = ["Layer", "K scale", "V scale", "Q scale"]
    rows = [
        [str(index), *(_range(one.get(name)) for name in _SCALES)] for index, one in layers.items()
    ]
    if steps:
        header.append("Steps on Q and K")
        for index, row in zip(layers, rows, strict=True):
            row.append(", ".join(steps.get(index, "-")))
    print_table(header, rows)


def _facts(record: Any) -> str:
    facts = record.model_dump(exclude_none=True)
    return one_line(", ".join(f"{name}={value}" for name, value in facts.items()) or "not stated")


def _range(values: list[float] | None) -> str:
    if values is None:
        return "-"
    return f"{values[0]:.4g}" if len(values) == 1 else f"{min(values):.4g} to {max(values):.4g}"
