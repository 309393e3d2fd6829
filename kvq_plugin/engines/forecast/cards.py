"""The GPUs that a forecast can be for."""

from typing import NamedTuple


class Card(NamedTuple):
    capability: int  # 90 is Hopper
    gibibytes: float  # that CUDA can use

    @property
    def is_hopper(self) -> bool:
        return self.capability == 90


CARDS = {
    "h100": Card(90, 79.2),
    "h200": Card(90, 139.8),
    "b200": Card(100, 178.4),
    "a100": Card(80, 79.3),
    "l40s": Card(89, 44.4),
    "l4": Card(89, 22.0),
}
