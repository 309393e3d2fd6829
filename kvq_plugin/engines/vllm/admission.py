"""Lets no more requests run than have a recent window, where the cache's format needs one."""

import functools
from collections.abc import Callable
from typing import Any

from kvq_plugin.engines.vllm import LIMIT_METHOD, patches
from kvq_plugin.engines.vllm.formats import CACHE_DTYPES
from kvq_plugin.engines.vllm.writer import logger


@functools.cache
def install_hooks() -> None:
    if not patches.problem(patches.ADMISSION, None):
        patches.around(None, patches.BATCH_DEFAULTS, _keep_the_operators_choice)
        patches.after(None, f"{patches.CORE}._initialize_kv_caches", _limit)


def may_limit(config: Any) -> bool:
    """Otherwise every request that the configuration allows gets a window."""
    if not _needs_window(config.cache_config.cache_dtype) or patches.problem(
        patches.ADMISSION, None
    ):
        return False
    return config.scheduler_config.max_num_active_seqs is None


def _needs_window(cache_dtype: str) -> bool:
    return cache_dtype in CACHE_DTYPES and CACHE_DTYPES[cache_dtype].needs_window


def _keep_the_operators_choice(stock: Callable[..., None], flags: Any, *args: Any) -> None:
    """A worker cannot tell --max-num-seqs from its default. This changes nothing else in vLLM."""
    if _needs_window(flags.kv_cache_dtype):
        flags.max_num_active_seqs = flags.max_num_active_seqs or flags.max_num_seqs
    stock(flags, *args)


def _limit(core: Any, vllm_config: Any) -> None:
    """Before the scheduler is built."""
    if not may_limit(vllm_config):
        return
    scheduler = vllm_config.scheduler_config
    limits = core.model_executor.collective_rpc(LIMIT_METHOD)
    most = min(filter(None, limits), default=scheduler.max_num_seqs)
    if most < scheduler.max_num_seqs:
        scheduler.max_num_active_seqs = most
        logger.info(
            "kvq runs at most %d requests at once, so that each has a recent window. "
            "--max-num-seqs gives more of them one, and leaves a smaller cache.",
            most,
        )
