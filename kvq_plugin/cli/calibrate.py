"""`kvq calibrate`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from kvq_plugin.cli import options
from kvq_plugin.cli.output import progress_bar, require_distinct, require_writable
from kvq_plugin.errors import InputError, about_file


def calibrate(
    model: options.Model,
    output: Annotated[Path, typer.Option("--output", "-o", help="The profile to write.")],
    recipe: Annotated[str, typer.Option(help="absmax, or a recipe file.")] = "absmax",
    text: options.Text = None,
    max_model_len: Annotated[
        int | None,
        typer.Option(min=2, help="The longest context to serve. By default, the model's."),
    ] = None,
    per: Annotated[str | None, typer.Option(help="head (the default) or tensor.")] = None,
    headroom: Annotated[
        float | None,
        typer.Option(help="The least range over the largest value seen. By default, 2."),
    ] = None,
    device: options.Device = "auto",
    trust_remote_code: options.TrustRemoteCode = False,
) -> None:
    """Measure a model's K, V and Q, and save their scales as a profile."""
    from kvq_plugin.calibrate import absmax
    from kvq_plugin.calibrate import text as texts
    from kvq_plugin.calibrate.model import load_model
    from kvq_plugin.profile.native import save_profile
    from kvq_plugin.text_formats import read_json, validated

    fields: dict[str, Any] = {}
    if recipe.lower() != "absmax":
        if not Path(recipe).is_file():
            raise InputError(f"--recipe must be absmax or a recipe file, not {recipe!r}")
        with about_file(Path(recipe)):
            fields = validated(absmax.Settings, read_json(Path(recipe))).model_dump()
    flags = {"per": per, "headroom": headroom}
    fields |= {name: value for name, value in flags.items() if value is not None}
    settings = validated(absmax.Settings, fields)
    text = text or texts.CALIBRATION_TEXT
    require_writable(output)
    require_distinct(output, text, Path(recipe), Path(model, "model.safetensors"))
    texts.check(text)

    loaded = load_model(model, device=device, trust_remote_code=trust_remote_code)
    with progress_bar("Calibrating") as advance:
        profile = absmax.calibrate(
            loaded, settings, text, max_model_len=max_model_len, on_progress=advance
        )
    save_profile(profile, output)
    typer.echo(f"Wrote {output}: {len(profile.layers)} layers, {profile.recipe.tokens:,} tokens.")
