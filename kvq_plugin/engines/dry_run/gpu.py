"""Makes torch report a card that is not there. Its tensors go to the meta device."""

import os
import sys
from importlib import import_module
from typing import Any
from weakref import WeakSet

import torch
from torch.overrides import TorchFunctionMode

from kvq_plugin.engines.dry_run.cards import Card
from kvq_plugin.engines.dry_run.stubs import Stub, StubModules, override, stub

DEVICES = 256  # enough for any parallelism
_READS = ("cpu", "item", "tolist", "__float__", "__int__", "__bool__")


def simulate(card: Card, kernel_libraries: str) -> None:
    """For the rest of this process, which must not have imported the engine."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    import_module("torch._dynamo")  # Its import would query the device.
    sys.meta_path.insert(0, StubModules(kernel_libraries))
    # The engine's Python needs only names from these, so they may be missing.
    sys.meta_path.append(StubModules("torchvision|cuda|cutlass|quack|tilelang"))
    stub("triton.runtime.jit:KernelInterface", __getitem__=Stub())
    sys.modules["pynvml"] = Stub()  # It would describe this machine's cards.

    total, memory, device = int(card.gibibytes * 2**30), _MetaMemory(), Stub()
    device.name, device.total_memory, device.is_integrated = card.name, total, False
    device.major, device.minor = card.capability
    device.multi_processor_count = card.multiprocessors
    used, free = memory.used, lambda *_, **__: (total - memory.used(), total)
    for api in ("torch.cuda", "torch.accelerator"):
        stub(api, "synchronize", "empty_cache", "set_stream", "reset_peak_memory_stats")
        stub(api, is_available=True, device_count=DEVICES, current_stream=Stub(), memory_stats={})
        override(api, memory_allocated=used, max_memory_allocated=used, memory_reserved=used)
    stub("torch.accelerator", "set_device_index", current_device_index=0)
    stub("torch.cuda", "_lazy_init", "set_device", "is_current_stream_capturing", current_device=0)
    stub("torch.cuda", get_device_properties=device)
    stub("torch.cuda.memory", get_allocator_backend="meta")
    stub("torch", get_device_module=torch.cuda)
    override("torch.accelerator", get_memory_info=free)
    override("torch.cuda", mem_get_info=free, Stream=Stub, Event=Stub, stream=Stub, device=Stub)
    override("torch", Event=Stub)
    override("torch.version", cuda=torch.version.cuda or "13.0")
    torch.overrides._push_mode(memory)


def join_ranks(rank: int, world_size: int) -> None:
    """The other ranks do not exist, and collectives do nothing."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group(
        "fake", store=FakeStore(), rank=rank, world_size=world_size
    )
    new_group = torch.distributed.new_group
    override("torch.distributed", new_group=lambda ranks=None, *_, **__: new_group(ranks))
    stub("torch.distributed", "monitored_barrier")


class _MetaMemory(TorchFunctionMode):
    """Counts the bytes of the tensors that would be on the GPU. Each reads back as ones."""

    def __init__(self) -> None:
        self._storages: WeakSet[torch.UntypedStorage] = WeakSet()

    def used(self, *_: Any, **__: Any) -> int:
        return sum(storage.nbytes() for storage in self._storages)

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, args, kwargs = getattr(function, "__name__", ""), list(args), dict(kwargs or {})
        if name in ("cuda", "pin_memory"):
            function, args = torch.Tensor.to, [args[0], "meta" if name == "cuda" else "cpu"]
        elif name == "device" and args and _is_gpu(args[0]):
            args = ["meta"]
        elif name == "to" and args[1:] and _is_gpu(args[1]):
            args[1] = "meta"
        elif (name in _READS or (name == "to" and "cpu" in args[1:2])) and args[0].is_meta:
            args[0] = torch.ones_like(args[0], device="cpu")
        if _is_gpu(kwargs.get("device")):
            kwargs["device"] = "meta"
        if kwargs.pop("pin_memory", False) and function is torch.zeros:
            function = torch.empty  # Staging buffers take gigabytes, and no step reads them.
        result = function(*args, **kwargs)
        if isinstance(result, torch.Tensor) and result.is_meta:
            self._storages.add(result.untyped_storage())
        return result


def _is_gpu(device: object) -> bool:
    return type(device) is int or (isinstance(device, str | torch.device) and "cuda" in str(device))
