"""`kvq compare`."""

import asyncio
import math
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Annotated, Any

import typer

from kvq_plugin.cli import options
from kvq_plugin.cli.output import print_table, progress_bar, warn
from kvq_plugin.cli.overwrite import require_replaceable
from kvq_plugin.cli.signals import run_until_signalled
from kvq_plugin.errors import InputError, about_file
from kvq_plugin.evaluate.compare import figures, recording, tokens, workload
from kvq_plugin.evaluate.compare import report as reporting
from kvq_plugin.evaluate.compare.client import Client, ServedModel
from kvq_plugin.evaluate.compare.connection import Connection
from kvq_plugin.evaluate.compare.recording import TOP_TOKENS, Recording, Workload
from kvq_plugin.evaluate.compare.run import Side, run
from kvq_plugin.files import write_atomically
from kvq_plugin.sources import text as texts
from kvq_plugin.urls import server_root

_WORKLOAD_OPTIONS = ("text", "prompts", "length", "new_tokens", "concurrency", "rounds")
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
    max_kl: Annotated[
        float | None,
        typer.Option(
            help=f"Exit with 1 if the KL is higher. By default, {figures.DEFAULT_MAX_KL:g} nats."
        ),
    ] = None,
    trust_remote_code: options.TrustRemoteCode = False,
) -> None:
    """Run the same prompts against two servers, and report how their tokens and speeds differ.

    Exits with 1 if the verdict is bad or unknown, or a request failed. All that came is reported.
    """
    if max_kl is not None and not 0 <= max_kl < math.inf:
        raise InputError(f"--max-kl must be a number of nats, 0 or more, not {max_kl}")
    given = {"baseline": (baseline, baseline_key)}
    given |= {"candidate": (candidate, candidate_key)} if candidate else {}
    connections, files = {}, {}
    for name, (place, key) in given.items():
        options.require_key(key, f"--{name}-key")
        if "://" in place:
            connections[name] = Connection(server_root(place, f"the {name}"), key, timeout)
        elif not Path(place).exists():
            raise InputError(f"{place} is neither a file nor a URL such as http://HOST:PORT")
        else:
            files[name] = Path(place)
    if not candidate and (not record or as_json or report or max_kl is not None):
        raise InputError("name a candidate to compare with, or only --record the baseline")
    if record and not connections:
        raise InputError("--record needs a server's URL")
    if record and report and record.resolve() == report.resolve():
        raise InputError("--record and --report must be different files")
    for output in filter(None, (record, report)):
        require_replaceable(output, text, *files.values())
    sides = {name: recording.load(path) for name, path in files.items()}
    _require_one_workload(context, list(sides.values()))
    if text:
        texts.check(text)

    # Tokens match best when they are named alike, and a recording may lack ids.
    wants_ids = all(map(tokens.has_ids, sides.values()))
    clients = {name: Client(one, wants_ids=wants_ids) for name, one in connections.items()}
    with closing(asyncio.new_event_loop()) as loop:
        models = {name: loop.run_until_complete(_greet(name, one)) for name, one in clients.items()}
        if not sides:  # Recordings bring their prompts, and the spellings of their tokens.
            tokenizer = tokenizer or models["baseline"].root or models["baseline"].id
        loaded = _tokenizer(tokenizer, trust_remote_code) if tokenizer else None
        recorded = next(iter(sides.values()), None)
        work = recorded.workload if recorded else _workload(models.values(), loaded, context.params)
        for name, client in clients.items():
            setup, cache_formats = loop.run_until_complete(client.setup())
            sides[name] = Recording(
                url=client.connection.url,
                model=models[name].id,
                setup=setup,
                cache_formats=cache_formats,
                workload=work,
                replies=[None] * len(work.cases),
                spellings=recorded.spellings if recorded else {},
            )
        if sides["baseline"].is_quantised:
            warn(reporting.QUANTISED_BASELINE)
        if live := [Side(client, sides[name]) for name, client in clients.items()]:
            _run(loop, live)
    for side in sides.values() if loaded else ():
        side.spellings = tokens.find_spellings(side, loaded)

    is_failure = any(one.errors or not one.is_complete for one in sides.values())
    # The figures come first, and no output is lost for another's failure.
    with ExitStack() as afterwards:
        if record and any(live[-1].recording.replies):
            afterwards.callback(lambda: warn(f"wrote {recording.save(live[-1].recording, record)}"))
        if candidate:
            limit = figures.DEFAULT_MAX_KL if max_kl is None else max_kl
            result = figures.compare(sides["baseline"], sides["candidate"], limit)
            is_failure |= result.verdict in ("bad", "unknown")
            _show(result, report, as_json=as_json)
        else:
            for cause, count in sides["baseline"].errors.items():
                warn(f"{count} requests failed: {cause}")
    raise typer.Exit(int(is_failure))


def _require_one_workload(context: typer.Context, recordings: Sequence[Recording]) -> None:
    for name in _WORKLOAD_OPTIONS if recordings else ():
        if (source := context.get_parameter_source(name)) and source.name != "DEFAULT":
            raise InputError(f"a recording has its prompts; leave out --{name.replace('_', '-')}")
    if any(one.workload != recordings[0].workload for one in recordings):
        raise InputError("the recordings have different prompts; make both with the same options")


async def _greet(name: str, client: Client) -> ServedModel:
    try:
        return await client.greet()
    except InputError as error:
        remedy = f"; check --{name}-key" if str(error).startswith(("HTTP 401", "HTTP 403")) else ""
        url = client.connection.url
        raise InputError(f"the {name} at {url} names no model: {error}{remedy}") from None


def _workload(models: Iterable[ServedModel], tokenizer: Any, chosen: dict[str, Any]) -> Workload:
    count, length, new_tokens = chosen["prompts"], chosen["length"], chosen["new_tokens"]
    if limit := min(filter(None, (model.max_model_len for model in models)), default=None):
        if (room := limit - new_tokens - _SPARE_TOKENS) < _SPARE_TOKENS:
            raise InputError(f"a server holds only {limit:,} tokens; lower --new-tokens")
        if room < length:
            warn(f"a server holds {limit:,} tokens, so prompts have at most {(length := room):,}")
    # Generous: 8 bytes for a prompt's token, and 48 for a log-probability.
    if 2 * count * (8 * length + 48 * TOP_TOKENS * new_tokens) > recording.MAX_BYTES:
        raise InputError("that is over 256 MiB of prompts and replies; lower --prompts")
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


def _tokenizer(name: str, trust_remote_code: bool) -> Any:
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code)
    except Exception as error:  # The hub and the tokenizers each have errors of their own.
        remedy = "give --tokenizer, or --trust-remote-code if it has code of its own"
        raise InputError(f"cannot load the tokenizer {name}; {remedy} ({error})") from None


def _run(loop: asyncio.AbstractEventLoop, sides: Sequence[Side]) -> None:
    """An interrupt ends it early, and keeps what has come."""
    with progress_bar("Comparing") as advance:
        if run_until_signalled(loop, run(sides, advance)):
            warn("interrupted")
    for side in sides:
        loop.run_until_complete(side.client.connection.http.aclose())


def _show(result: figures.Comparison, report: Path | None, *, as_json: bool) -> None:
    if as_json:
        typer.echo(result.model_dump_json(indent=2))
        warn(reporting.verdict(result))
    else:
        print_table(reporting.HEADER, reporting.rows(result))
        lines = (reporting.verdict(result), *reporting.sentences(result, quotes_servers=True))
        typer.echo("\n".join(lines))
    if report:
        with about_file(report):
            write_atomically(report, reporting.page(result).encode())
