"""The GPUs that `--gpu` names."""

import re
from typing import NamedTuple

from kvq_plugin.errors import InputError


class Card(NamedTuple):
    name: str  # as the driver gives it; vLLM's defaults depend on it
    capability: tuple[int, int]
    multiprocessors: int
    gibibytes: float  # that CUDA can use


CARDS = {
    "h100": Card("NVIDIA H100 80GB HBM3", (9, 0), 132, 79.2),
    "h200": Card("NVIDIA H200", (9, 0), 132, 139.8),
    "b200": Card("NVIDIA B200", (10, 0), 148, 178.4),
    "a100": Card("NVIDIA A100-SXM4-80GB", (8, 0), 108, 79.3),
    "l40s": Card("NVIDIA L40S", (8, 9), 142, 44.4),
    "l4": Card("NVIDIA L4", (8, 9), 58, 22.0),
    "rtx4090": Card("NVIDIA GeForce RTX 4090", (8, 9), 128, 23.5),
    "rtx5090": Card("NVIDIA GeForce RTX 5090", (12, 0), 170, 31.4),
}


def card_named(text: str) -> Card:
    parts = re.fullmatch(
        r"(\w+)(?::([1-9][0-9]{0,3}(?:\.[0-9]+)?)(?:gi?b?)?)?", text.strip().lower()
    )
    if not parts or parts[1] not in CARDS:
        raise InputError(
            f"--gpu must be one of {', '.join(CARDS)}, with its GiB of memory if they differ, "
            f"as in a100:40; not {text!r}"
        )
    card = CARDS[parts[1]]
    return card._replace(gibibytes=float(parts[2])) if parts[2] else card
