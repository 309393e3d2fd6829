"""Whether a vLLM engine exchanges cached bytes with other engines or an outside store."""

from typing import Any

from vllm.v1.worker.worker_base import WorkerBase

from kvq_plugin.engines.settings import DISABLED_PEER
from kvq_plugin.engines.vllm.hooks import after
from kvq_plugin.engines.vllm.limits import is_private
from kvq_plugin.errors import InputError


def has_peers(vllm_config: Any) -> bool:
    transfer = vllm_config.kv_transfer_config
    return transfer is not None and not is_private(vars(transfer))


def refuse_peers() -> None:
    """For a kvq that is turned off: stop any worker that has peers."""

    def check(worker: Any, *_: Any, **__: Any) -> None:
        if has_peers(worker.vllm_config):
            raise InputError(DISABLED_PEER)

    after(WorkerBase, "__init__", check)
