"""`kvq compare`."""

import asyncio
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Annotated, Any

import typer

from kvq_plugin.cli import options
from kvq_plugin.cli.output import print_table, progress_bar, warn
from kvq_plugin.cli.overwrite import require_replaceable
from kvq_plugin.cli.signals import run_until_signalled
from kvq_plugin.errors import InputError, about_file
from kvq_plugin.evaluate.compare import figures, recording, workload
from kvq_plugin.evaluate.compare import report as reporting
from kvq_plugin.evaluate.compare.client import TOP_TOKENS, Client, ServedModel
from kvq_plugin.evaluate.compare.recording import Recording, Workload
from kvq_plugin.evaluate.compare.run import Side, run
from kvq_plugin.files import write_atomically
from kvq_plugin.sources import text as texts
from kvq_plugin.urls import server_root

_WORKLOAD_OPTIONS = (
    "text",
    "tokenizer",
    "prompts",
    "length",
    "new_tokens",
    "concurrency",
    "rounds",
)
_SPARE_TOKENS = 16  # Engines keep a few of their context for themselves.


def compare(
    context: typer.Context,
    baseline: Annotated[str, typer.Argument(help="A server's URL, or a recording of one.")],
    candidate: Annotated[
        str | None, typer.Argument(help="Likewise. Leave it out to --record the baseline.")
    ] = None,
    record: Annotated[
        Path | None, typer.Option(help="Save the last server's prompts and replies here.")
    ] = None,
    text: options.Text = None,
    tokenizer: Annotated[
        str | None, typer.Option(help="A hub name or a folder. By default, the served model's.")
    ] = None,
    prompts: Annotated[int, typer.Option(min=1, help="How many, and as many codes.")] = 48,
    length: Annotated[int, typer.Option(min=16, help="The most tokens in a prompt.")] = 2048,
    new_tokens: Annotated[int, typer.Option(min=2, help="To decode after each.")] = 64,
    concurrency: Annotated[int, typer.Option(min=1, max=1024, help="Requests at a time.")] = 8,
    rounds: Annotated[int, typer.Option(min=0, help="Of timing. 0 leaves speed out.")] = 5,
    timeout: Annotated[float, typer.Option(min=0.001, help="Seconds for a reply.")] = 300,
    baseline_key: Annotated[
        str | None, typer.Option(envvar="KVQ_BASELINE_KEY", help="The baseline's API key.")
    ] = None,
    candidate_key: Annotated[
        str | None, typer.Option(envvar="KVQ_CANDIDATE_KEY", help="The candidate's API key.")
    ] = None,
    as_json: options.Json = False,
    report: Annotated[Path | None, typer.Option(help="Write an HTML page.")] = None,
) -> None:
    """Run the same prompts against two servers, and report how their tokens and speeds differ.

    Exits with 1 if a request failed or the run was cut short. All that came is still reported.
    """
    given = {"baseline": (baseline, baseline_key)}
    given |= {"candidate": (candidate, candidate_key)} if candidate else {}
    clients, files = {}, {}
    for name, (place, key) in given.items():
        options.require_key(key, f"--{name}-key")
        if "://" in place:
            clients[name] = Client(server_root(place, f"the {name}"), key, timeout)
        elif not Path(place).exists():
            raise InputError(f"{place} is neither a file nor a URL such as http://HOST:PORT")
        else:
            files[name] = Path(place)
    if not candidate and (not record or as_json or report):
        raise InputError("name a candidate to compare with, or only --record the baseline")
    if record and not clients:
        raise InputError("--record needs a server's URL")
    if record and report and record.resolve() == report.resolve():
        raise InputError("--record and --report must be different files")
    for output in filter(None, (record, report)):
        require_replaceable(output, text, *files.values())
    sides = {name: recording.load(path) for name, path in files.items()}
    _require_one_workload(context, list(sides.values()))
    if text:
        texts.check(text)

    with closing(asyncio.new_event_loop()) as loop:
        served = {name: loop.run_until_complete(_greet(name, one)) for name, one in clients.items()}
        models = [model for model, _ in served.values()]
        work = next(iter(sides.values())).workload if sides else _workload(models, context.params)
        for name, (model, setup) in served.items():
            sides[name] = Recording(
                url=clients[name].url,
                model=model.id,
                setup=setup,
                workload=work,
                replies=[None] * len(work.cases),
            )
        if live := [Side(client, sides[name]) for name, client in clients.items()]:
            _run(loop, live)
    if record and any(live[-1].recording.replies):
        warn(f"wrote {recording.save(live[-1].recording, record)}")
    if candidate:
        _show(figures.compare(sides["baseline"], sides["candidate"]), report, as_json=as_json)
    else:
        for cause, count in sides["baseline"].errors.items():
            warn(f"{count} requests failed: {cause}")
    raise typer.Exit(int(any(one.errors or not one.is_complete for one in sides.values())))


def _require_one_workload(context: typer.Context, recordings: Sequence[Recording]) -> None:
    for name in _WORKLOAD_OPTIONS if recordings else ():
        if (source := context.get_parameter_source(name)) and source.name != "DEFAULT":
            raise InputError(f"a recording has its prompts; leave out --{name.replace('_', '-')}")
    if any(one.workload != recordings[0].workload for one in recordings):
        raise InputError("the recordings have different prompts; make both with the same options")


async def _greet(name: str, client: Client) -> tuple[ServedModel, str | None]:
    try:
        return await client.served_model(), await client.setup()
    except InputError as error:
        remedy = f"; check --{name}-key" if str(error).startswith(("HTTP 401", "HTTP 403")) else ""
        raise InputError(f"the {name} at {client.url} names no model: {error}{remedy}") from None


def _workload(models: Sequence[ServedModel], chosen: dict[str, Any]) -> Workload:
    count, length, new_tokens = chosen["prompts"], chosen["length"], chosen["new_tokens"]
    if limit := min(filter(None, (model.max_model_len for model in models)), default=None):
        if (room := limit - new_tokens - _SPARE_TOKENS) < _SPARE_TOKENS:
            raise InputError(f"a server holds only {limit:,} tokens; lower --new-tokens")
        if room < length:
            warn(f"a server holds {limit:,} tokens, so prompts have at most {(length := room):,}")
    # Generous: 8 bytes for a prompt's token, and 48 for a log-probability.
    if 2 * count * (8 * length + 48 * TOP_TOKENS * new_tokens) > recording.MAX_BYTES:
        raise InputError("that is over 256 MiB of prompts and replies; lower --prompts")
    tokenizer = _tokenizer(chosen["tokenizer"] or models[0].root or models[0].id)
    path = Path(chosen["text"] or texts.VERIFICATION_TEXT)
    for omission in texts.omissions(path, tokenizer):
        warn(f"{path}: {omission}")
    cases = workload.text_cases(path, tokenizer, count, length, new_tokens)
    return Workload(
        cases=[*cases, *workload.recall_cases(tokenizer, count, length)],
        length=length,
        new_tokens=new_tokens,
        concurrency=chosen["concurrency"],
        rounds=chosen["rounds"],
    )


def _tokenizer(name: str) -> Any:
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # The hub and the tokenizers each have errors of their own.
        raise InputError(f"cannot load the tokenizer {name}; give --tokenizer ({error})") from None


def _run(loop: asyncio.AbstractEventLoop, sides: Sequence[Side]) -> None:
    """An interrupt ends it early, and keeps what has come."""
    with progress_bar("Comparing") as advance:
        if run_until_signalled(loop, run(sides, advance)):
            warn("interrupted")
    for side in sides:
        loop.run_until_complete(side.client.http.aclose())


def _show(result: figures.Comparison, report: Path | None, *, as_json: bool) -> None:
    if as_json:
        typer.echo(result.model_dump_json(indent=2))
    else:
        print_table(reporting.HEADER, reporting.rows(result))
        typer.echo("\n".join(reporting.sentences(result)))
    if report:
        with about_file(report):
            write_atomically(report, reporting.page(result).encode())
