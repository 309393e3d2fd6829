"""Follows a vLLM worker through its life, whichever worker class it is."""

import functools
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import vllm
from vllm.distributed import parallel_state
from vllm.v1.worker.worker_base import WorkerBase

from kvq_plugin.engines.channels import channels_of
from kvq_plugin.engines.model_tree import Place, places_in
from kvq_plugin.engines.settings import (
    attention_mode,
    draft_profile_path,
    is_profile_auto,
    profile_path,
    recent_tokens,
    sampling_percent,
)
from kvq_plugin.engines.startup import Startup
from kvq_plugin.engines.transfer import require_agreed_profile
from kvq_plugin.engines.vllm import REPORT_METHOD, TESTED_VERSIONS, kvq4, window
from kvq_plugin.engines.vllm.hooks import after
from kvq_plugin.engines.vllm.layer import VllmLayer
from kvq_plugin.engines.vllm.peers import has_peers
from kvq_plugin.engines.vllm.survey import (
    cached_layers,
    decode_tokens,
    facts_of,
    is_quantised,
    unrun_because,
)
from kvq_plugin.engines.vllm.writer import logger
from kvq_plugin.errors import InputError
from kvq_plugin.profile.identity import numbers_in
from kvq_plugin.runtime.announcement import NO_DRAFT, announce, announce_draft, warn
from kvq_plugin.runtime.facts import LayerFacts, WorkerFacts
from kvq_plugin.runtime.sharding import HeadShard
from kvq_plugin.runtime.worker import WorkerRuntime
from kvq_plugin.shaping.channel_order import EngineChannels

_ENGINE = "vLLM"


@functools.cache
def install_hooks() -> None:
    after(WorkerBase, "__init__", lambda worker, *_, **__: _Follower(worker))


def _mark_compiled_graphs(vllm_config: Any, name: str, value: str) -> None:
    """Where kvq shapes or attends, the graph has no cast of Q, so it is cached apart."""
    if not isinstance(vllm_config.additional_config, dict):
        raise InputError("kvq needs vLLM's additional_config to be a dict")
    vllm_config.additional_config[name] = value


def _has_draft_cache(layer: LayerFacts) -> bool:
    return layer.index is None and layer.fp8_dtype is not None and layer.shares_with is None


class _Follower:
    def __init__(self, worker: Any) -> None:
        self._worker = worker
        self._config = worker.vllm_config
        self._weights_are_asleep = False
        self._attention, self._recent_tokens = attention_mode(), recent_tokens()
        self._sampling_percent = sampling_percent()
        kvq4.prepare(self._config)
        model = self._config.model_config
        self._runtime = WorkerRuntime(
            engine=_ENGINE,
            engine_version=vllm.__version__,
            model_name=model.model if model else None,
            model_config=model.hf_config.to_dict() if model else {},
            profile_path=profile_path(),
            model_revision=model.revision if model else None,
        )
        if digest := self._runtime.shaping_digest:
            _mark_compiled_graphs(self._config, "kvq_shaping", digest)
        setattr(worker, REPORT_METHOD, self._runtime.report)
        hooks: dict[str, Callable[..., None]] = {
            "load_model": self._loaded,
            "set_kv_cache_layout": self._laid_out,
            "compile_or_warm_up_model": self._warmed_up,
            "reload_weights": self._reloaded,
            "finish_weight_update": self._reloaded,
            "sleep": self._slept,
            "wake_up": self._woke,
        }
        for method, action in hooks.items():
            if hasattr(worker, method):
                after(worker, method, action)

    def _loaded(self, *_: Any, **__: Any) -> None:
        dtypes = [module.kv_cache_dtype for module in cached_layers(self._config).values()]
        self._has_fp8 = any(map(is_quantised, (self._config.cache_config.cache_dtype, *dtypes)))
        self._startup = Startup(
            self._runtime, logger, has_fp8=self._has_fp8, unrun_because=unrun_because(self._worker)
        )
        if not self._startup.will_fit:
            self._attach()

    def _laid_out(self, *_: Any, **__: Any) -> None:
        """The first point at which a cache can be built. Nothing is compiled or measured yet."""
        self._startup.run(
            parallel_state.get_world_group,
            self._live_model,
            self._attach if self._startup.will_fit else lambda: None,
        )

    def _live_model(self) -> Any:
        from kvq_plugin.engines.vllm.live import VllmModel

        layers = {module: one for module, one in self._survey().items() if one.index is not None}
        return VllmModel(self._worker, self._facts(), layers)

    def _survey(self) -> dict[Any, LayerFacts]:
        modules = cached_layers(self._config)
        # A draft model's layers are registered too, but are not part of the served model.
        served = dict.fromkeys(modules.values(), Place(""))
        if self._has_fp8 or self._startup.will_fit:
            served = self._places(self._worker.get_model(), modules)
        places = served
        if draft_profile_path() and (draft := self._draft_model()):
            places = self._places(draft, modules) | served
        channels = channels_of(places)
        return {
            module: facts_of(
                name,
                module,
                self._config,
                self._shard(name, module, places.get(module)),
                channels.get(module, EngineChannels()),
                is_draft=module not in served,
            )
            for name, module in modules.items()
        }

    def _attach(self) -> None:
        runtime, parallel = self._runtime, self._config.parallel_config
        device = self._worker.device or torch.device("cpu")
        layers = [VllmLayer(module, facts) for module, facts in self._survey().items()]
        drafts = [one for one in layers if draft_profile_path() and _has_draft_cache(one.facts)]
        # Ranks that split a sequence between them each write different tokens.
        context_rank = self._rank() % parallel.decode_context_parallel_size
        runtime.attach(
            self._facts(),
            [layer for layer in layers if layer not in drafts],
            device,
            workers=parallel.world_size_across_dp,
            replica=f"{parallel.data_parallel_index}/{context_rank}",
        )
        if digest := runtime.shaping_digest:
            _mark_compiled_graphs(self._config, "kvq_shaping", digest)
        if readers := runtime.readers:
            attended = [layer.name for layer in runtime.state.layers if not layer.stock_attention]
            _mark_compiled_graphs(self._config, "kvq_attention", ",".join(attended))
            window.follow(self._worker, readers, runtime.state)
        announce(
            runtime.state,
            logger,
            has_fp8=self._has_fp8,
            tested=TESTED_VERSIONS,
            is_probed=self._startup.knows_model,
        )
        if path := draft_profile_path():
            self._attach_draft(drafts, device, path)
        if has_peers(self._config):
            require_agreed_profile(runtime, logger, has_fp8=self._has_fp8)

    def _attach_draft(self, layers: list[VllmLayer], device: torch.device, path: Path) -> None:
        state, speculation = self._runtime.state, self._config.speculative_config
        if not layers:
            # Only the last stage of a pipeline has the draft model.
            if speculation is None or parallel_state.get_pp_group().is_last_rank:
                warn(state, logger, NO_DRAFT)
            return
        model = speculation.draft_model_config
        draft = replace(
            self._facts(),
            config=model.hf_config.to_dict(),
            max_model_len=min(model.max_model_len, self._config.model_config.max_model_len),
            stage=None,
            profile_is_auto=False,
        )
        self._runtime.attach_draft(draft, layers, device, path)
        shaped = (layer.name for layer in state.layers if layer.steps and layer.index is None)
        _mark_compiled_graphs(self._config, "kvq_draft_shaping", ",".join(shaped))
        announce_draft(state, logger)

    def _draft_model(self) -> Any:
        speculates = self._config.speculative_config is not None
        return self._worker.model_runner.get_draft_model() if speculates else None

    def _facts(self) -> WorkerFacts:
        scheduler = self._config.scheduler_config
        return WorkerFacts(
            engine=_ENGINE,
            config=self._runtime.model_config,
            max_model_len=getattr(self._config.model_config, "max_model_len", 0),
            has_fp8=self._has_fp8,
            stage=self._stage(cached_layers(self._config)),
            profile_is_auto=is_profile_auto(),
            attention=self._attention,
            recent_tokens=self._recent_tokens,
            sampling_percent=self._sampling_percent,
            max_requests=scheduler.max_num_seqs,
            batch_tokens=scheduler.max_num_batched_tokens,
            decode_tokens=decode_tokens(self._config),
        )

    def _warmed_up(self, *_: Any, **__: Any) -> None:
        self._runtime.adopt_scales()  # vLLM 0.26 may have calculated some.
        self._runtime.require_shaping_in_force()
        self._runtime.start_counting()

    def _reloaded(self, *_: Any, **__: Any) -> None:
        self._runtime.adopt_scales()

    def _slept(self, *_: Any, **__: Any) -> None:
        self._weights_are_asleep = True

    def _woke(self, tags: list[str] | None = None, **_: Any) -> None:
        # The scales share the weights' memory, which must not be touched while it is unmapped.
        self._weights_are_asleep &= tags is not None and "weights" not in tags
        if not self._weights_are_asleep:
            self._runtime.restore_scales()

    def _rank(self) -> int:
        if self._config.parallel_config.tensor_parallel_size == 1:
            return 0
        return int(parallel_state.get_tensor_model_parallel_rank())

    def _places(self, model: Any, modules: dict[str, Any]) -> dict[Any, Place]:
        registry = self._config.compilation_config.static_forward_context
        places = places_in(model, registry=registry)
        return {module: places[module] for module in modules.values() if module in places}

    def _stage(self, modules: dict[str, Any]) -> set[int] | None:
        parallel = self._config.parallel_config
        if parallel.pipeline_parallel_size == 1:
            return None
        skipped = (
            name for name, module in modules.items() if not is_quantised(module.kv_cache_dtype)
        )
        layers = range(*self._config.model_config.get_layers_start_end_indices(parallel))
        return set(layers).difference(*map(numbers_in, skipped))

    def _shard(self, name: str, module: Any, place: Place | None) -> HeadShard:
        ranks = self._config.parallel_config.tensor_parallel_size
        if ranks == 1 or module.get_attn_backend().is_mla():  # Each rank holds the whole latent.
            return HeadShard(0, module.num_kv_heads, module.num_kv_heads)
        total = (place and place.total_kv_heads) or self._configured_kv_heads(name, place)
        return HeadShard.of_rank(self._rank(), ranks, module.num_kv_heads, total)

    def _configured_kv_heads(self, name: str, place: Place | None) -> int:
        model, numbers = self._config.model_config, numbers_in(name)
        differs_by_layer = getattr(model.model_arch_config, "per_layer_overrides", None)
        if differs_by_layer and place and numbers:
            return int(model.model_arch_config[numbers[0]].total_num_kv_heads)
        return int(model.get_total_num_kv_heads())
