"""`kvq export`."""

from enum import Enum
from pathlib import Path
from typing import Annotated

import typer

from kvq_plugin.cli.overwrite import require_replaceable
from kvq_plugin.errors import InputError, about_file
from kvq_plugin.files import write_atomically


class Target(str, Enum):
    SGLANG_JSON = "sglang-json"
    COMPRESSED_TENSORS = "compressed-tensors"


def export(
    profile: Annotated[Path, typer.Argument(help="Anything that `kvq inspect` reads.")],
    to: Annotated[Target, typer.Option(case_sensitive=False, help="The format to write.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="A file, or a new folder.")],
    tp: Annotated[
        int, typer.Option(min=1, max=1024, help="sglang-json: the tensor-parallel size.")
    ] = 1,
    model: Annotated[
        str | None,
        typer.Option(help="compressed-tensors: the weights to link. By default, the profile's."),
    ] = None,
    per_head: Annotated[
        bool,
        typer.Option(
            "--per-head", help="compressed-tensors: keep per-head scales; needs FlashAttention-3."
        ),
    ] = False,
) -> None:
    """Write a profile in a form that an engine loads without kvq."""
    from kvq_plugin.profile import scale_json
    from kvq_plugin.profile.load import load_profile
    from kvq_plugin.profile.overlay import export_overlay

    scales = load_profile(profile)
    if to is Target.SGLANG_JSON:
        require_replaceable(output, profile)
        contents = scale_json.to_bytes(scales, ranks=tp)
        with about_file(output):
            write_atomically(output, contents)
        typer.echo(f"Wrote {output}, with the largest of each layer's K and V scales.")
    else:
        export_overlay(scales, _folder_of(model or scales.model.name), output, per_head=per_head)
        typer.echo(f"Wrote {output}. It links to the weights, so they must stay where they are.")


def _folder_of(model: str | None) -> Path:
    if model is None:
        raise InputError("the profile names no model; give one with --model")
    if (folder := Path(model).expanduser()).is_dir():
        return folder
    from huggingface_hub import snapshot_download

    wanted = ["*.safetensors", "*.json", "*.txt", "*.model", "*.jinja", "*.py", "*.tiktoken"]
    try:
        return Path(snapshot_download(model, allow_patterns=wanted, ignore_patterns=["*/*"]))
    except Exception as error:  # The hub has errors of its own.
        raise InputError(f"cannot find {model}; name its folder with --model: {error}") from error
