"""`kvq calibrate`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from kvq_plugin.cli import options
from kvq_plugin.cli.output import progress_bar, warn
from kvq_plugin.cli.overwrite import is_in_a_model, require_replaceable
from kvq_plugin.errors import InputError, about_file

MAX_MODEL_LEN = 2**31 - 1  # engines hold positions in 32 bits


def calibrate(
    context: typer.Context,
    model: options.Model,
    output: Annotated[Path, typer.Option("--output", "-o", help="The profile to write.")],
    engine_flags: Annotated[
        list[str] | None,
        typer.Argument(metavar="[-- ENGINE FLAGS]", help="With --engine: those you serve with."),
    ] = None,
    engine: Annotated[
        options.Engine | None,
        typer.Option(
            case_sensitive=False, help="Run the model in this engine, and not in transformers."
        ),
    ] = None,
    recipe: Annotated[
        str, typer.Option(help="absmax (scales), precise (also shapes Q and K), or a recipe file.")
    ] = "absmax",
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
    dtype: options.Dtype = "auto",
    attention: Annotated[
        str | None,
        typer.Option(
            help="What precise fits for. stock (the default) rounds Q too, and suits either "
            "attention. kvq fits for K alone: quicker, and better under kvq's attention only."
        ),
    ] = None,
    cache: Annotated[
        str | None, typer.Option(help="fp8 (the default), or kvq4, which implies precise.")
    ] = None,
) -> None:
    """Measure a model's K, V and Q, and save a profile that fits them to the cache."""
    from kvq_plugin.fit.recipes import RECIPES, fit_profile
    from kvq_plugin.fit.settings import Settings
    from kvq_plugin.profile.locate import BUNDLED_NAME
    from kvq_plugin.profile.native import save_profile
    from kvq_plugin.sources import text as texts
    from kvq_plugin.text_formats import read_json, validated

    if max_model_len and max_model_len > MAX_MODEL_LEN:
        raise InputError(f"--max-model-len can be at most {MAX_MODEL_LEN}; give the one you serve")
    if engine_flags and engine is None:
        raise InputError(f"{engine_flags[0]} is no option of kvq's; engine flags need --engine")
    source = context.get_parameter_source("recipe")  # --cache may imply another.
    fields: dict[str, Any] = {} if source and source.name == "DEFAULT" else {"recipe": recipe}
    if recipe.lower() not in RECIPES:
        if not Path(recipe).is_file():
            names = ", ".join(RECIPES)
            raise InputError(f"--recipe must be {names} or a recipe file, not {recipe!r}")
        with about_file(Path(recipe)):
            fields = validated(Settings, read_json(Path(recipe))).model_dump(exclude_unset=True)
    flags = {"per": per, "headroom": headroom, "attention": attention, "cache": cache}
    fields |= {name: value for name, value in flags.items() if value is not None}
    settings = validated(Settings, fields)
    path = text or texts.CALIBRATION_TEXT
    require_replaceable(output, path, Path(recipe))
    if output.suffix.lower() == ".safetensors" and is_in_a_model(output):
        warn(f"an engine may load {output.name} as weights; beside them, name it {BUNDLED_NAME}")
    texts.check(path)

    if engine:
        from kvq_plugin.cli.engine_fit import fit_in_engine

        shared = engine.launch.model_flags(max_model_len, None if device == "auto" else device)
        shared += ["--dtype", dtype] if dtype != "auto" else []
        shared += ["--trust-remote-code"] if trust_remote_code else []
        profile = fit_in_engine(engine, [model, *shared, *(engine_flags or ())], settings, text)
    else:
        from kvq_plugin.sources.huggingface.model import load_model

        loaded = load_model(model, device=device, dtype=dtype, trust_remote_code=trust_remote_code)
        for omission in texts.omissions(path, loaded.tokenizer):
            warn(f"{path}: {omission}")
        with progress_bar("Calibrating") as advance:
            profile = fit_profile(
                loaded,
                settings,
                path,
                max_model_len=max_model_len,
                on_progress=advance,
                on_warning=warn,
            )
    save_profile(profile, output)
    typer.echo(
        f"Wrote {output}: {len(profile.layers)} layers, {profile.recipe.tokens:,} tokens, "
        f"run in {profile.recipe.dtype}."
    )
    if profile.recipe.rope:
        for_cache = f" for --kv-cache-dtype {profile.recipe.cache}" if profile.recipe.cache else ""
        typer.echo(
            f"It shapes Q and K in {len(profile.shaping)} layers{for_cache}, "
            f"for contexts of up to {profile.recipe.max_model_len:,} tokens."
        )
