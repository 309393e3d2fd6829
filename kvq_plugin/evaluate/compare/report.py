"""A comparison as a table, a few sentences and one HTML page."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from kvq_plugin.errors import one_line
from kvq_plugin.evaluate.compare.figures import (
    CLOSE_KL,
    MAX_RECALL_KL,
    Comparison,
    Figure,
    Server,
)
from kvq_plugin.evaluate.page import document, paragraph, table

HEADER = ("", "Baseline", "Candidate")
QUANTISED_BASELINE = (
    "the baseline's cache is quantised, so the KL is not the whole cost; "
    "serve it with --kv-cache-dtype bfloat16"
)
# What comes before any words of the server's own.
_KIND_OF_FAILURE = re.compile(r"HTTP \d+|[^:(]*", re.IGNORECASE)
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


def verdict(result: Comparison) -> str:
    limit = f"the limit of {result.max_kl:g}"
    if result.kl and result.kl.value > result.max_kl:
        fault = f"Its KL is above {limit}; see --max-kl."
    else:
        fault = f"The KL of its recalled codes is above {max(result.max_kl, MAX_RECALL_KL):g}."
    reasons = {
        "close": f"The candidate is within {CLOSE_KL:g} nats of the baseline.",
        "degraded": f"The candidate differs from the baseline, but its KL is within {limit}.",
        "bad": f"The candidate is far from the baseline. {fault}",
        "unknown": "Not all was measured." if result.kl else "The KL was not measured.",
    }
    return f"Verdict: {result.verdict}. {reasons[result.verdict]}"


def sentences(result: Comparison, *, quotes_servers: bool) -> Iterator[str]:
    """A server's error may echo a prompt, in any form."""
    servers = {"baseline": result.baseline, "candidate": result.candidate}
    if result.baseline.is_quantised:
        yield f"Warning: {QUANTISED_BASELINE}."
    for name, server in servers.items():
        setup = f"; {server.setup}" if server.setup else ""
        yield one_line(f"The {name} is {server.model} at {server.url}{setup}.")
    yield (
        f"Both decoded {result.tokens:,} tokens after the same text, from prompts of up to "
        f"{result.length:,} tokens, {result.concurrency} at a time. ± is two standard errors."
    )
    if result.lacks_spellings:
        yield "Some figures need the spellings of a server's token ids; give --tokenizer."
    elif not all(server.has_ids for server in servers.values()):
        yield "Not both gave token ids, so tokens were matched by their spelling."
    if result.short_replies:
        yield (
            f"{result.short_replies} replies have log-probabilities for too few tokens. "
            "The servers must take ignore_eos, and score every token."
        )
    for name, server in servers.items():
        yield from _shortfalls(name, server, result.requests, quotes_servers)


def page(result: Comparison) -> str:
    notes = map(paragraph, sentences(result, quotes_servers=False))
    figures = table(HEADER, rows(result))
    return document("Two servers compared", paragraph(verdict(result)), figures, *notes)


def _shortfalls(name: str, server: Server, requests: int, quotes_servers: bool) -> Iterator[str]:
    if not server.is_complete:
        yield f"The {name}'s run is incomplete, with {server.replies} of {requests} replies."
    counts: Counter[str] = Counter()
    for cause, count in server.errors.items():
        counts[cause if quotes_servers else _KIND_OF_FAILURE.findall(cause)[0]] += count
    for cause, count in counts.items():
        yield one_line(f"{count} of the {name}'s requests failed: {cause}")


def _shown(figure: Figure | None, style: str) -> str:
    if figure is None:
        return "not measured"
    noise = "" if figure.noise is None else f" ± {figure.noise:{style}}"
    return f"{figure.value:{style}}{noise}"
