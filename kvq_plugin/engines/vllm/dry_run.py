"""vLLM's start-up for `kvq check`, with no weights, no forward pass and no other process."""

import os
from contextlib import suppress
from types import SimpleNamespace
from typing import Any
from unittest.mock import Mock

from kvq_plugin.engines.dry_run.gpu import DEVICES, join_ranks
from kvq_plugin.engines.dry_run.outcome import Capacity, Outcome
from kvq_plugin.engines.dry_run.stubs import Stub, override, stub
from kvq_plugin.engines.flags import with_cache_dtype

ENGINE = "vLLM"
KERNEL_LIBRARIES = (
    r"vllm\.(.*\.)?_\w*C(_\w+)?|vllm.third_party.deep_gemm|vllm.device_allocator.cumem"
    "|flashinfer.(gemm|fused_moe|.*cute.*)"
)
_LOADER, _REGISTRY = "vllm.model_executor.model_loader", "vllm.model_executor.models.registry"
_ACTIVATION_BYTES = 4 * 2**30  # With less to spare, only a real start shows whether they fit.
_WORKER = "vllm.v1.worker.gpu_worker:Worker"


def prepare() -> None:
    # Without the second, vLLM looks for nvcc here and for kernels on NVIDIA's server.
    os.environ |= {"VLLM_NO_USAGE_STATS": "1", "VLLM_HAS_FLASHINFER_CUBIN": "1"}
    override("torch:ops", _C=Stub(), _moe_C=Stub())
    stub("torch.library", register_fake=Stub())
    from vllm.platforms.cuda import NonNvmlCudaPlatform

    override("vllm.platforms", _current_platform=NonNvmlCudaPlatform())
    platform = "vllm.platforms.cuda:CudaPlatformBase"
    stub(platform, device_count=DEVICES, get_device_communicator_cls=f"{__name__}.Stub")
    stub("vllm.distributed.parallel_state", _node_count=1)
    stub("vllm.distributed.parallel_state:GroupCoordinator", "create_mq_broadcaster")
    stub(
        "vllm.distributed.device_communicators.shm_broadcast:MessageQueue",
        "create_from_process_group",
    )
    # A subprocess would not have the card, and a failed import would pass for a refusal.
    override(_REGISTRY, _run_in_subprocess=lambda inspect: inspect())
    override(_REGISTRY, _try_inspect_model_cls=lambda _, model: model.inspect_model_cls())
    stub(f"{_REGISTRY}:_LazyRegisteredModel", "_save_modelinfo_to_cache")

    from vllm.model_executor import model_loader

    loaders = model_loader._LOAD_FORMAT_TO_MODEL_LOADER
    loaders |= dict.fromkeys(loaders, model_loader.DummyModelLoader)
    override(f"{_LOADER}:DummyModelLoader", __init__=model_loader.BaseModelLoader.__init__)
    stub(f"{_LOADER}.dummy_loader", "initialize_single_dummy_weight")
    stub(f"{_LOADER}.base_loader", "process_weights_after_loading")
    stub(f"{_LOADER}.utils", "record_metadata_for_reloading")  # Its meta copies would be counted.
    stub(
        "vllm.v1.worker.gpu.model_runner:GPUModelRunner", "profile_run", profile_cudagraph_memory=0
    )
    stub(_WORKER, "extensible_kv_cache_unsupported_reason")


def configure(arguments: list[str], cache: str | None, outcome: Outcome) -> tuple[Any, int]:
    """The engine's configuration, and its number of pipeline stages."""
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.entrypoints.common.cli_args import make_arg_parser, validate_parsed_serve_args
    from vllm.usage.usage_lib import UsageContext
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = FlexibleArgumentParser(prog="vllm")
    make_arg_parser(parser.add_subparsers(dest="subparser").add_parser("serve"))
    flags = parser.parse_args(["serve", *with_cache_dtype(arguments, cache or "fp8")])
    validate_parsed_serve_args(flags)
    flags.model = flags.model_tag or flags.model
    engine_args = AsyncEngineArgs.from_cli_args(flags)
    config = engine_args.create_engine_config(UsageContext.OPENAI_API_SERVER)
    outcome.cache = config.cache_config.cache_dtype
    outcome.max_model_len = config.model_config.max_model_len
    return config, config.parallel_config.pipeline_parallel_size


def start(config: Any, stage: int, outcome: Outcome) -> Capacity:
    """The stage's first rank, which answers for all the others."""
    from vllm.v1.core.kv_cache_utils import get_kv_cache_capacity
    from vllm.v1.engine.core import EngineCore
    from vllm.v1.executor.uniproc_executor import UniProcExecutor

    parallel, caches = config.parallel_config, []
    rank = stage * parallel.world_size // parallel.pipeline_parallel_size
    join_ranks(rank, parallel.world_size_across_dp)
    stub("vllm.v1.executor.uniproc_executor:UniProcExecutor", _distributed_args=("", rank, 0))
    override(
        _WORKER, initialize_from_config=lambda self, kv_cache_config: caches.append(kv_cache_config)
    )
    executor = UniProcExecutor(config)
    ask = executor.collective_rpc
    executor.collective_rpc = lambda *args, **options: ask(*args, **options) * parallel.world_size
    executor.compile_or_warm_up_model = Mock(side_effect=StopIteration)
    with suppress(StopIteration):
        EngineCore._initialize_kv_caches(
            SimpleNamespace(model_executor=executor, collective_rpc=ask), config
        )
    outcome.max_model_len = config.model_config.max_model_len  # -1 is fitted to the memory.
    tokens, _ = get_kv_cache_capacity(config, caches[0])
    size = max(tensor.size for tensor in caches[0].kv_cache_tensors)
    is_estimate = not config.cache_config.kv_cache_memory_bytes
    spare = size * (1 - outcome.max_model_len / tokens)
    if (
        is_estimate
        and spare < _ACTIVATION_BYTES
        and config.model_config.original_max_model_len != -1
    ):
        outcome.cannot_tell = (
            f"one request leaves {spare / 2**30:.1f} GiB for activations and CUDA graphs, which "
            "only a GPU can measure; a lower --max-model-len leaves more"
        )
    return Capacity(tokens=tokens, is_estimate=is_estimate, bytes_per_token=round(size / tokens))
