"""Follows a vLLM worker through its start-up, whichever worker class it is."""

import functools
from collections.abc import Callable
from typing import Any

import vllm
from vllm.v1.worker.worker_base import WorkerBase

from kvq_plugin.engines.vllm import TESTED_VERSIONS, is_tested
from kvq_plugin.engines.vllm.survey import cached_layers, describe_takeover
from kvq_plugin.engines.vllm.writer import logger
from kvq_plugin.version import __version__


@functools.cache
def install_hooks() -> None:
    _after(WorkerBase, "__init__", _follow)


def _follow(worker: Any) -> None:
    _after(worker, "load_model", lambda: _announce(worker))


def _announce(worker: Any) -> None:
    layers = cached_layers(worker.vllm_config)
    if not any("fp8" in layer.kv_cache_dtype for layer in layers.values()):
        return
    logger.info("kvq %s %s.", __version__, describe_takeover(layers))
    if not is_tested(vllm.__version__):
        logger.warning(
            "kvq was tested with vLLM %s, not %s. KVQ_DISABLE=1 turns it off.",
            " and ".join(TESTED_VERSIONS),
            vllm.__version__,
        )


def _after(owner: Any, method: str, action: Callable[..., None]) -> None:
    """Run `action` after each call of a method. On a class, it is given the instance."""
    original = getattr(owner, method)

    @functools.wraps(original)
    def hooked(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        action(*args[: isinstance(owner, type)])
        return result

    setattr(owner, method, hooked)
