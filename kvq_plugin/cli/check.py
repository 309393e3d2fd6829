"""`kvq check`."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Annotated

import typer

from kvq_plugin.cli import options, serve
from kvq_plugin.cli.output import print_table
from kvq_plugin.engines.dry_run.cards import CARDS, card_named
from kvq_plugin.engines.dry_run.outcome import Outcome
from kvq_plugin.engines.flags import unread_configs
from kvq_plugin.errors import one_line

REFUSED, CANNOT_TELL = 1, 4


def check(
    arguments: options.ModelAndFlags,
    engine: Annotated[
        options.Engine, typer.Option(case_sensitive=False, help="The server that would run.")
    ] = options.Engine.VLLM,
    profile: options.ServedProfile = None,
    draft_profile: serve.DraftProfile = None,
    gpu: Annotated[
        str, typer.Option(help=f"The card: {', '.join(CARDS)}. a100:40 has 40 GiB of memory.")
    ] = "h100",
    as_json: options.Json = False,
) -> None:
    """Ask the installed engine what `kvq serve` would do with these flags. Needs no weights or GPU.

    Exits with 1 if it would refuse to start, and with 4 if kvq cannot tell.
    """
    from kvq_plugin.engines.dry_run.run import dry_run

    card = card_named(gpu)
    environment, cache = serve.environment_for(engine, arguments, profile, draft_profile)
    outcome = dry_run(engine.value, card, environment, arguments, cache)
    outcome.unread_flags = [f"--config={path}" for path in unread_configs(arguments)]
    if as_json:
        typer.echo(outcome.model_dump_json(indent=2))
    else:
        if outcome.layers:
            print_table(("Layers", "Backend", "Write", "Attention", "Profile"), _rows(outcome))
        typer.echo("\n".join(map(one_line, _sentences(outcome, gpu.upper()))))
    raise typer.Exit(CANNOT_TELL if outcome.cannot_tell else REFUSED if outcome.refusal else 0)


def _rows(outcome: Outcome) -> Iterator[Sequence[str]]:
    alike = defaultdict(list)
    for layer in outcome.layers:
        owners = (layer.written_by_kvq, layer.attended_by_kvq)
        use = "shaping" if layer.is_shaped else "scales" if layer.has_profile_scales else "none"
        row = (layer.backend, *("kvq" if is_ours else outcome.engine for is_ours in owners), use)
        alike[row].append(layer.index)
    return ((_as_ranges(indices), *row) for row, indices in alike.items())


def _sentences(outcome: Outcome, card: str) -> Iterator[str]:
    if outcome.cannot_tell:
        yield f"kvq cannot tell whether {outcome.engine} would start: {outcome.cannot_tell}"
    elif outcome.refusal:
        yield f"On {card}, {outcome.engine} would refuse to start: {outcome.refusal}"
    else:
        yield f"With --kv-cache-dtype {outcome.cache} on {card}, {outcome.engine} would start."
    by_note = defaultdict(list)
    for layer in outcome.layers:
        left = f"the engine's write: {layer.reason}" if layer.reason else None
        if layer.attention_reason and not left:
            left = f"the engine's attention: {layer.attention_reason}"
        for note in filter(None, (left, *layer.notes)):
            by_note[note].append(layer.index)
    for note, indices in by_note.items():
        is_all = len(indices) == len(outcome.layers)
        yield f"{'All layers' if is_all else f'Layers {_as_ranges(indices)}'}: {note}."
    if room := outcome.capacity:
        count = f"{'At most ' * room.is_estimate}{room.tokens:,}"
        yield f"{count} tokens fit, at {room.bytes_per_token:,} bytes each on a GPU."
        if room.requests_with_window:
            yield f"{room.requests_with_window:,} requests at a time get a recent window."
    yield from outcome.warnings


def _as_ranges(indices: Sequence[int | None]) -> str:
    served = (index for index in indices if index is not None)
    runs = groupby(enumerate(served), key=lambda pair: pair[1] - pair[0])
    spans = ([index for _, index in run] for _, run in runs)
    ranges = [f"{one[0]}-{one[-1]}" if len(one) > 1 else str(one[0]) for one in spans]
    return ", ".join(ranges + ["draft"] * (None in indices))
