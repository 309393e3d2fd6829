"""One length's figures as a Markdown table with its method, and the files that hold them."""

import shlex
from collections.abc import Iterator
from pathlib import Path

from kvq_plugin.bench.quality.caches import SETUPS
from kvq_plugin.bench.quality.engine import BATCH
from kvq_plugin.bench.quality.figures import Estimate, Quality, Row
from kvq_plugin.bench.report import table, write_files
from kvq_plugin.evaluate.compare.recording import TOP_TOKENS

_HEADER = (
    "Cache",
    "KL from fp16",
    "KL from bf16",
    "Codes recalled, %",
    "Answers unlike bf16's, %",
    "Capacity, tokens",
)
_METHOD = """\
- **±** is one standard error. Capacity is exact, as the engine reports it.
- **KL** is in 1e-3 nats, over the {top} likeliest tokens and the rest as one. The engine is made to
  decode {scored_tokens:,} given tokens, in {spans} spans from the last quarter of the context,
  {batch} at a time. The error is over spans. Text: {text}; {texts} x {length:,} tokens.
- **The references** are the same weights in stock vLLM. All caches but the first serve the model in
  bf16, so bf16's KL from fp16 is the floor that no cache can be expected to beat.
- **Recall:** the context is filled with lines that give a made-up word a six-digit code, and
  {codes} are asked for, greedily. Answers are compared by their digits.
- **Calibrated** scales are per tensor, absmax / 448 over kvq's calibration text, in a
  compressed-tensors checkpoint, as llm-compressor makes them."""


def save(quality: Quality, folder: Path) -> list[str]:
    """Returns the files' names."""
    name = f"quality-{quality.settings.length}"
    files = {f"{name}.md": markdown(quality), f"{name}.json": quality.model_dump_json(indent=1)}
    return write_files({name: text.encode() for name, text in files.items()}, folder)


def markdown(quality: Quality) -> str:
    return "\n\n".join(_sections(quality)) + "\n"


def _sections(quality: Quality) -> Iterator[str]:
    settings = quality.settings
    versions = ", ".join(f"{name} {version}" for name, version in settings.versions.items())
    changes = [*map("=".join, settings.variables.items()), f"--max-model-len={settings.longest}"]
    yield f"# {Path(settings.model).name} at {settings.length:,} tokens, on {settings.card}"
    yield f"{versions}. With `{shlex.join([*changes, *settings.engine_flags])}`."
    yield table(_HEADER, map(_cells, quality.rows))
    counts = quality.model_dump(include={"scored_tokens", "spans", "texts", "codes"})
    yield _METHOD.format(
        top=TOP_TOKENS, batch=BATCH, text=settings.text, length=settings.length, **counts
    )
    yield "## What served each cache"
    yield "\n".join(f"- **{SETUPS[row.cache].title}:** {_note(row)}" for row in quality.rows)


def _cells(row: Row) -> list[str]:
    title = SETUPS[row.cache].title
    if row.capacity is None:
        return [title, "failed" if row.failure else "not run", *[""] * (len(_HEADER) - 2)]
    return [
        title,
        *(_cell(one, 1000, 2) for one in (row.kl_from_fp16, row.kl_from_bf16)),
        *(_cell(one, 100, 1) for one in (row.recall, row.unlike_bf16)),
        f"{row.capacity:,}",
    ]


def _cell(estimate: Estimate | None, factor: int, places: int) -> str:
    numbers = (estimate.value, estimate.standard_error) if estimate else ()
    return " ± ".join(f"{one * factor:.{places}f}" for one in numbers if one is not None)


def _note(row: Row) -> str:
    if row.failure:
        return f"failed, with `{row.failure.replace('`', '')}`"
    return " ".join([f"{row.served_by or 'not run with these settings'}.", *row.warnings])
