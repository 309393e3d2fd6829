"""A method of an engine that kvq wraps or calls, and whether it is still as kvq expects."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from inspect import Parameter
from typing import Any

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


@dataclass(frozen=True)
class Patch:
    target: str
    # Those that kvq relies on, in order. Others must be optional, unless this ends with "...".
    parameters: str
    why: str

    @property
    def known(self) -> list[str]:
        return self.parameters.removesuffix("...").split()

    def problem(self, find: Callable[[str], Any]) -> str | None:
        """`find` gives the target's function."""
        try:
            found = inspect.signature(find(self.target)).parameters
        except Exception as error:  # An import can fail in any way.
            return f"{self.target} is missing ({error})"
        positional = [name for name, one in found.items() if one.kind in _POSITIONAL]
        leading = [name for name in self.known if name in positional]
        new = (one for name, one in found.items() if name not in self.known)
        if (
            found.keys() >= set(self.known)
            and positional[: len(leading)] == leading
            and (self.parameters.endswith("...") or all(map(_is_optional, new)))
        ):
            return None
        return f"{self.target} has changed: it takes ({', '.join(found)})"


def wrapped(stock: Callable[..., Any], handler: Callable[..., Any]) -> Callable[..., Any]:
    """A method with the stock one's signature. `handler` takes that one, and then its arguments."""
    return functools.wraps(stock)(lambda *args, **options: handler(stock, *args, **options))


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """An attribute of the instance. Afterwards, one that came from its class does so again."""
    before = {name: vars(owner)[name]} if name in vars(owner) else {}
    vars(owner)[name] = value
    try:
        yield
    finally:
        del vars(owner)[name]
        vars(owner).update(before)


def in_use(*arguments: object, **options: object) -> list[str]:
    """The names of the optional arguments that ask for something."""
    named = [*(("an argument", one) for one in arguments), *options.items()]
    return [name for name, value in named if value is not None and value is not False]


def _is_optional(parameter: Parameter) -> bool:
    return parameter.default is not Parameter.empty or parameter.kind in _VARIADIC
