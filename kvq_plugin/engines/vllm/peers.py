"""Whether a vLLM engine exchanges cached bytes with other engines or an outside store."""

from collections.abc import Mapping
from typing import Any

from vllm.v1.worker.worker_base import WorkerBase

from kvq_plugin.engines.settings import DISABLED_PEER
from kvq_plugin.engines.vllm.hooks import after
from kvq_plugin.errors import InputError


def has_peers(vllm_config: Any) -> bool:
    transfer = vllm_config.kv_transfer_config
    return transfer is not None and not _is_private(vars(transfer))


def refuse_peers() -> None:
    """For a kvq that is turned off: stop any worker that has peers."""

    def check(worker: Any, *_: Any, **__: Any) -> None:
        if has_peers(worker.vllm_config):
            raise InputError(DISABLED_PEER)

    after(WorkerBase, "__init__", check)


def _is_private(connector: Mapping[str, Any]) -> bool:
    """Whether only this process reads what it stores. An unknown connector may have peers."""
    name, options = connector.get("kv_connector"), connector.get("kv_connector_extra_config") or {}
    if connector.get("kv_connector_module_path"):
        return False
    if name == "MultiConnector":
        return all(map(_is_private, options.get("connectors", ())))
    if name == "OffloadingConnector":
        spec = options.get("spec_name", "CPUOffloadingSpec")
        is_in_memory = spec in ("CPUOffloadingSpec", "TieringOffloadingSpec")
        return is_in_memory and not options.get("secondary_tiers")
    return name in (None, "SimpleCPUOffloadConnector")
