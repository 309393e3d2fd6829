"""How a token is named: by its id where the server gives that, and else by its spelling."""

from collections.abc import Mapping
from typing import Any

from kvq_plugin.evaluate.compare.recording import Position, Recording

_ID_PREFIX = "token_id:"  # vLLM's own notation, which version 1 recordings can hold too


def name_of(token_id: int) -> str:
    return f"{_ID_PREFIX}{token_id}"


def is_id(token: str) -> bool:
    return token.startswith(_ID_PREFIX)


def is_whole(token: str) -> bool:
    """Special tokens and the pieces of characters have no spelling of their own."""
    return bool(token) and "\N{REPLACEMENT CHARACTER}" not in token


def has_ids(recording: Recording) -> bool:
    """True without replies, since ids are preferred."""
    return all(is_id(reply[0].token) for reply in recording.replies if reply)


def find_spellings(recording: Recording, tokenizer: Any) -> dict[str, str]:
    """Of the ids in the replies, and in the prompts that hold codes for any server to copy."""
    names: set[str] = set()
    for case, reply in zip(recording.workload.cases, recording.replies, strict=True):
        names.update(map(name_of, case.prompt if case.code else ()))
        for position in reply or ():
            names.update([position.token], dict(position.log_probs))
    # A model's vocabulary can be padded beyond its tokenizer's.
    known = (token_id for token_id in range(len(tokenizer)) if name_of(token_id) in names)
    return {name_of(token_id): tokenizer.decode([token_id]) for token_id in known}


def spelt(reply: list[Position], spellings: Mapping[str, str]) -> list[Position]:
    """Without leading spaces, which for SentencePiece's tokens one engine gives and one drops."""

    def spell(token: str) -> str:
        return spellings.get(token, token).removeprefix(" ")

    def merged(position: Position) -> list[tuple[str, float]]:
        likeliest: dict[str, float] = {}
        for token, log_prob in position.log_probs:
            likeliest[spell(token)] = max(log_prob, likeliest.get(spell(token), log_prob))
        return list(likeliest.items())

    return [Position(token=spell(one.token), id=one.id, log_probs=merged(one)) for one in reply]
