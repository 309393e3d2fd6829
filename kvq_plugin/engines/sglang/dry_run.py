"""SGLang's start-up for `kvq check`, with no weights, no forward pass and no other process."""

import os
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import Mock

import torch

from kvq_plugin.engines.dry_run.gpu import join_ranks
from kvq_plugin.engines.dry_run.outcome import Capacity, Outcome
from kvq_plugin.engines.dry_run.stubs import Stub, override, stub
from kvq_plugin.engines.sglang import launch
from kvq_plugin.profile.identity import ModelIdentity

ENGINE = "SGLang"
KERNEL_LIBRARIES = (
    "sgl_kernel(?!.scalar_type)|sgl_fa3|deep_gemm|deep_ep|flash_mla|flashinfer|cutlass|quack|tilelang"
    "|sglang.kernels.jit.utils.compile.loader|sglang.srt.speculative.cpp_ngram"
)
_SRT = "sglang.srt"
_SCHEDULER = f"{_SRT}.managers.scheduler:Scheduler"


def prepare() -> None:
    # It would ask nvidia-smi about this machine's card.
    stub(f"{_SRT}.utils.device", get_nvgpu_memory_capacity=torch.cuda.mem_get_info()[1] // 2**20)
    _import_models_on_demand()
    from sglang.srt.distributed.parallel_state import GroupCoordinator
    from sglang.srt.model_loader.loader import BaseModelLoader, DummyModelLoader
    from sglang.srt.plugins import load_plugins

    def without_communicators(group: Any, **options: Any) -> None:
        build_group(group, **options | {name: False for name in options if name.startswith("use_")})

    load_plugins()
    build_group, GroupCoordinator.__init__ = GroupCoordinator.__init__, without_communicators
    DummyModelLoader.__init__ = BaseModelLoader.__init__
    override(
        f"{_SRT}.model_executor.model_runner_components.load_model_utils",
        get_model_loader=lambda load_config, **_: DummyModelLoader(load_config),
    )
    stub(f"{_SRT}.model_loader.loader", "initialize_dummy_weights")
    stub(
        f"{_SRT}.distributed.bootstrap",
        "maybe_init_shared_mooncake_transfer_engine",
        "maybe_wait_for_gated_launch",
    )
    stub(
        f"{_SRT}.managers.tp_worker",
        "get_tokenizer",
        "get_processor",
        "get_tokenizer_from_processor",
        broadcast_pyobj=[0],
    )
    # kvq would refuse an absurd shape too, but only once the model is built.
    override(
        _SCHEDULER,
        init_tokenizer=lambda one: ModelIdentity.from_config(
            one.model_config.hf_config.to_dict(), None
        ),
    )
    stub(_SCHEDULER, "init_ipc_channels", "init_metrics_collector", "init_idle_sleeper")
    override(_SCHEDULER, init_all_cuda_graphs=Mock(side_effect=StopIteration))
    stub(f"{__package__}.writer", "_device_obstacle")


def configure(arguments: list[str], cache: str | None, outcome: Outcome) -> tuple[Any, int]:
    """The engine's configuration, and its number of pipeline stages."""
    from sglang.srt.arg_groups.model_override_base import resolving_view
    from sglang.srt.server_args import prepare_server_args

    flags = prepare_server_args(launch.command(arguments, cache)[3:])  # after `python -m MODULE`
    flags.resolve_once()
    flags.check_server_args()
    outcome.cache = resolving_view(flags).kv_cache_dtype
    return flags, resolving_view(flags).pp_size


def start(flags: Any, stage: int, outcome: Outcome) -> Capacity:
    """The stage's first rank."""
    from sglang.srt.managers.scheduler import Scheduler, SpawnRanks, publish, spawn_world_rank
    from sglang.srt.runtime_context import get_parallel

    rank = spawn_world_rank(flags, tp_rank=0, pp_rank=stage)
    publish(flags, role="scheduler", ranks=SpawnRanks(world_rank=rank, dp_rank=None, gpu_id=0))
    join_ranks(rank, get_parallel().tp_size * get_parallel().pp_size)
    scheduler = object.__new__(Scheduler)
    scheduler.ipc_channels = Stub()
    with suppress(StopIteration):
        scheduler.__init__(flags, SimpleNamespace(nccl_port=0))
    runner = scheduler.tp_worker.model_runner
    outcome.max_model_len = runner.model_config.context_len
    drafts = scheduler.draft_worker._draft_model_runners() if scheduler.draft_worker else ()
    size = sum(
        pool.mem_usage * 2**30 for pool in {one.token_to_kv_pool for one in (runner, *drafts)}
    )
    tokens = runner.max_total_num_tokens
    return Capacity(
        tokens=tokens,
        is_estimate=tokens != flags.max_total_tokens,
        bytes_per_token=round(size / (tokens + runner.page_size)),  # One page is padding.
    )


def _import_models_on_demand() -> None:
    """SGLang imports hundreds, and silently replaces one that fails with transformers' own."""
    from sglang.srt import models

    files = Path(models.__path__[0]).glob("*.py")
    entries = {path.stem: path.read_text().partition("\nEntryClass")[2] for path in files}
    os.environ["SGLANG_DISABLED_MODEL_ARCHS"] = ",".join(entries)
    from sglang.srt.models.registry import ModelRegistry, import_model_classes

    def load(architecture: str) -> bool:
        others = (name for name, classes in entries.items() if architecture not in classes)
        os.environ["SGLANG_DISABLED_MODEL_ARCHS"] = ",".join(others)
        found = import_model_classes.__wrapped__(models.__name__, strict=True)
        ModelRegistry.models = found | ModelRegistry.models
        return architecture in ModelRegistry.models

    def resolve(architectures: list[str]) -> Any:
        load(architectures[0])
        return stock(architectures)

    stock, ModelRegistry.resolve_model_cls = ModelRegistry.resolve_model_cls, resolve
    ModelRegistry.is_arch_supported = load
