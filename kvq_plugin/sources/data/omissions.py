"""Counts the parts of a data file that calibration leaves out."""

from collections import Counter
from enum import Enum

from kvq_plugin.errors import one_line

_MAX_EXAMPLES = 5


class Omission(Enum):
    """What is counted, and the rest of its sentence."""

    UNUSABLE = ("record", "that kvq cannot use")
    EMPTY = ("record", "with no text")
    REFUSED = ("conversation", "that the model's chat template refuses")
    IMAGE = ("image", "because kvq calibrates on text only")
    AUDIO = ("audio clip", "because kvq calibrates on text only")
    VIDEO = ("video", "because kvq calibrates on text only")
    PART = ("message part", "of a type that kvq does not read")
    FIELD = ("text field", "that kvq does not read")
    TOOL = ("tool definition", "that the model's chat template drops")
    TOOL_CALL = ("tool call", "that the model's chat template drops")
    REASONING = ("reasoning trace", "that the model's chat template drops")
    MESSAGE = ("message", "that the model's chat template drops")
    TEMPLATE = ("conversation", "because the model has no chat template")
    UNCHECKED = ("conversation", "for fields that the model's chat template drops")


class Omissions:
    def __init__(self) -> None:
        self._counts: Counter[Omission] = Counter()
        self._examples: dict[Omission, list[str]] = {kind: [] for kind in Omission}

    def add(self, kind: Omission, example: str = "", count: int = 1) -> None:
        self._counts[kind] += count
        examples = self._examples[kind]
        # An error's example is a whole clause, so one is enough.
        limit = 1 if kind in (Omission.UNUSABLE, Omission.REFUSED) else _MAX_EXAMPLES
        if example and len(examples) < limit and (example := one_line(example)) not in examples:
            examples.append(example)

    def first_error(self) -> str | None:
        errors = self._examples[Omission.REFUSED] + self._examples[Omission.UNUSABLE]
        return errors[0] if errors else None

    def sentences(self) -> list[str]:
        return [self._sentence(kind) for kind in Omission if self._counts[kind]]

    def _sentence(self, kind: Omission) -> str:
        (noun, rest), count = kind.value, self._counts[kind]
        plural = "" if count == 1 else "s"
        if kind is Omission.TEMPLATE:
            return f"Read {count:,} {noun}{plural} as plain text, {rest}."
        if kind is Omission.UNCHECKED:
            return f"Could not check {count:,} {noun}{plural} {rest}."
        examples = f" ({', '.join(self._examples[kind])})" if self._examples[kind] else ""
        return one_line(f"Left out {count:,} {noun}{plural} {rest}{examples}.")
