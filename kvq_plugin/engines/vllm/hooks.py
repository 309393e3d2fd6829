"""vLLM has no hooks into a worker's life, so kvq wraps its methods."""

import functools
from collections.abc import Callable
from typing import Any


def after(owner: Any, method: str, action: Callable[..., object]) -> None:
    """Run `action`, with the same arguments, after each call of a method."""
    original = getattr(owner, method)

    @functools.wraps(original)
    def hooked(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        action(*args, **kwargs)
        return result

    setattr(owner, method, hooked)


def before(owner: Any, method: str, action: Callable[..., object]) -> None:
    original = getattr(owner, method)

    @functools.wraps(original)
    def hooked(*args: Any, **kwargs: Any) -> Any:
        action(*args, **kwargs)
        return original(*args, **kwargs)

    setattr(owner, method, hooked)
