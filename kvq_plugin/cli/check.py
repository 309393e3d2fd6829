"""`kvq check`."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from importlib import import_module
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kvq_plugin.cli import options
from kvq_plugin.cli.output import print_table
from kvq_plugin.engines import settings
from kvq_plugin.engines.forecast.cards import CARDS
from kvq_plugin.errors import InputError, one_line

if TYPE_CHECKING:
    from kvq_plugin.engines.forecast.outcome import Outcome


def check(
    arguments: options.ModelAndFlags,
    engine: Annotated[
        options.Engine, typer.Option(case_sensitive=False, help="The server that would run.")
    ] = options.Engine.VLLM,
    profile: options.ServedProfile = None,
    gpu: Annotated[str, typer.Option(help=f"The card: {', '.join(CARDS)}.")] = "h100",
    as_json: options.Json = False,
) -> None:
    """Say what `kvq serve` would do with these flags, without weights, a GPU or the engine.

    Exits with 1 if it would refuse to start.
    """
    from kvq_plugin.engines.forecast.flags import Flags
    from kvq_plugin.engines.forecast.model import Model
    from kvq_plugin.engines.forecast.outcome import forecast
    from kvq_plugin.profile.load import load_profile
    from kvq_plugin.profile.locate import locate

    if (card := CARDS.get(gpu.strip().lower())) is None:
        raise InputError(f"--gpu must be one of {', '.join(CARDS)}, not {gpu!r}")
    flags = Flags(arguments)
    name, revision = flags.text("model", "model-path"), flags.text("revision")
    if not name:
        raise InputError("name the model first")
    is_auto = profile.strip().lower() == settings.AUTO if profile else settings.is_profile_auto()
    path = None if is_auto else Path(profile) if profile else settings.profile_path()
    fitted = load_profile(locate(path, name, revision)) if path else None

    kind = import_module(f"kvq_plugin.engines.{engine.value}.forecast").EngineSetup
    overrides, is_trusted = flags.mapping(kind.overrides_flag), flags.switch("trust-remote-code")
    model = Model(name, overrides, revision, is_trusted=is_trusted)
    setup = kind(model, flags, card, (fitted and fitted.recipe.cache) or "fp8")
    outcome = forecast(setup, fitted, is_auto=is_auto)
    outcome.unread_flags = flags.unread()
    if as_json:
        typer.echo(outcome.model_dump_json(indent=2))
    else:
        if outcome.layers:
            print_table(("Layers", "Backend", "Write", "Attention", "Profile"), _rows(outcome))
        typer.echo("\n".join(map(one_line, _sentences(outcome, gpu.upper(), kind.memory_flag))))
    raise typer.Exit(int(outcome.refusal is not None))


def _rows(outcome: "Outcome") -> Iterator[Sequence[str]]:
    alike = defaultdict(list)
    for layer in outcome.layers:
        owners = (layer.written_by_kvq, layer.attended_by_kvq)
        use = "shaping" if layer.is_shaped else "scales" if layer.has_profile_scales else "none"
        row = (layer.backend, *("kvq" if is_ours else outcome.engine for is_ours in owners), use)
        alike[row].append(layer.index or 0)
    return ((_as_ranges(indices), *row) for row, indices in alike.items())


def _sentences(outcome: "Outcome", card: str, memory_flag: str) -> Iterator[str]:
    start = f"With --kv-cache-dtype {outcome.cache} on {card}, {outcome.engine} would"
    yield f"{start} refuse to start: {outcome.refusal}" if outcome.refusal else f"{start} start."
    by_note = defaultdict(list)
    for layer in outcome.layers:
        left = f"the engine's write: {layer.reason}" if layer.reason else None
        if layer.attention_reason and not left:
            left = f"the engine's attention: {layer.attention_reason}"
        for note in filter(None, (left, *layer.notes)):
            by_note[note].append(layer.index or 0)
    for note, indices in by_note.items():
        is_all = len(indices) == len(outcome.layers)
        yield f"{'All layers' if is_all else f'Layers {_as_ranges(indices)}'}: {note}."
    if (room := outcome.capacity) and not room.tokens:
        yield "No tokens fit beside the weights."
    elif room:
        count = (
            f"About {float(f'{room.tokens:.2g}'):,.0f}" if room.is_estimate else f"{room.tokens:,}"
        )
        yield f"{count} tokens fit, at {room.bytes_per_token:,} bytes each on a GPU."
        if any(layer.attended_by_kvq for layer in outcome.layers):
            yield f"{room.requests_with_window:,} requests at a time get a recent window."
    elif outcome.layers:
        yield f"kvq cannot tell how many tokens fit; --{memory_flag} may help."
    yield from outcome.warnings
    if outcome.unread_flags:
        yield f"Not considered: {', '.join(outcome.unread_flags)}."


def _as_ranges(indices: Sequence[int]) -> str:
    runs = groupby(enumerate(indices), key=lambda pair: pair[1] - pair[0])
    spans = ([index for _, index in run] for _, run in runs)
    return ", ".join(f"{one[0]}-{one[-1]}" if len(one) > 1 else str(one[0]) for one in spans)
