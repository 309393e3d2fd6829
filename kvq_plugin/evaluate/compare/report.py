"""A comparison as a table, a few sentences and one HTML page."""

from collections.abc import Iterator, Sequence

from kvq_plugin.errors import one_line
from kvq_plugin.evaluate.compare.figures import Comparison, Figure, Server
from kvq_plugin.evaluate.page import document, paragraph, table

HEADER = ("", "Baseline", "Candidate")
_BY_SERVER = {
    "recall": ("Codes recalled", ".0%"),
    "prompt_tokens_per_second": ("Prompt tokens a second", ",.0f"),
    "output_tokens_per_second": ("Output tokens a second", ",.1f"),
}


def rows(result: Comparison) -> list[Sequence[str]]:
    servers = (result.baseline, result.candidate)
    return [
        ("KL of decoded tokens (nats)", "", _shown(result.kl, ".5f")),
        ("Top-1 agreement", "", _shown(result.agreement, ".1%")),
        ("KL of recalled codes (nats)", "", _shown(result.recall_kl, ".5f")),
        *(
            (label, *(_shown(getattr(server, field), style) for server in servers))
            for field, (label, style) in _BY_SERVER.items()
        ),
    ]


def sentences(result: Comparison) -> Iterator[str]:
    servers = {"baseline": result.baseline, "candidate": result.candidate}
    for name, server in servers.items():
        setup = f"; {server.setup}" if server.setup else ""
        yield one_line(f"The {name} is {server.model} at {server.url}{setup}.")
    yield (
        f"Both decoded {result.tokens:,} tokens after the same text, from prompts of up to "
        f"{result.length:,} tokens, {result.concurrency} at a time. ± is two standard errors."
    )
    if not result.tokens and all(server.replies for server in servers.values()):
        yield "No replies began alike. Do both serve the same model?"
    for name, server in servers.items():
        yield from _shortfalls(name, server, result.requests)


def page(result: Comparison) -> str:
    notes = map(paragraph, sentences(result))
    return document("Two servers compared", table(HEADER, rows(result)), *notes)


def _shortfalls(name: str, server: Server, requests: int) -> Iterator[str]:
    if not server.is_complete:
        yield f"The {name}'s run is incomplete, with {server.replies} of {requests} replies."
    for cause, count in server.errors.items():
        yield one_line(f"{count} of the {name}'s requests failed: {cause}")


def _shown(figure: Figure | None, style: str) -> str:
    if figure is None:
        return "not measured"
    noise = "" if figure.noise is None else f" ± {figure.noise:{style}}"
    return f"{figure.value:{style}}{noise}"
