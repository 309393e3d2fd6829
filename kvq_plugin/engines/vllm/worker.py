"""Follows a vLLM worker through its life, whichever worker class it is."""

import functools
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import vllm
from vllm.distributed import parallel_state

from kvq_plugin.engines.channels import channels_of
from kvq_plugin.engines.model_tree import Place, places_in
from kvq_plugin.engines.patch import Patch
from kvq_plugin.engines.settings import (
    REMEDY,
    attention_mode,
    draft_profile_path,
    fits_own_profile,
    is_profile_default,
    is_profile_required,
    may_lengthen_window,
    profile_path,
    recent_tokens,
    sampling_percent,
)
from kvq_plugin.engines.startup import LORA, StartFacts, Startup, require_real_weights
from kvq_plugin.engines.transfer import require_agreed_profile
from kvq_plugin.engines.vllm import (
    LIMIT_METHOD,
    NEED_METHOD,
    REPORT_METHOD,
    TESTED_VERSIONS,
    admission,
    compile_cache,
    formats,
    patches,
    window,
)
from kvq_plugin.engines.vllm.attention import AttentionImpl
from kvq_plugin.engines.vllm.layer import VllmLayer
from kvq_plugin.engines.vllm.patches import after, around
from kvq_plugin.engines.vllm.peers import has_peers
from kvq_plugin.engines.vllm.survey import (
    cached_layers,
    decode_tokens,
    facts_of,
    fit_unsupported_reason,
    is_quantised,
    refit_unsupported_reason,
)
from kvq_plugin.engines.vllm.weight_updates import WeightUpdates
from kvq_plugin.engines.vllm.writer import logger
from kvq_plugin.errors import InputError
from kvq_plugin.profile.identity import numbers_in
from kvq_plugin.runtime.announcement import NO_DRAFT, announce, announce_draft
from kvq_plugin.runtime.facts import LayerFacts, WorkerFacts
from kvq_plugin.runtime.obstacles import fp8_reason
from kvq_plugin.runtime.sharding import HeadShard
from kvq_plugin.runtime.worker import WorkerRuntime
from kvq_plugin.shaping.channel_order import EngineChannels

_ENGINE = "vLLM"


@functools.cache
def install_hooks() -> None:
    after(None, patches.WORKER_INIT, lambda worker, *_, **__: WorkerHooks(worker))


def _has_draft_cache(layer: LayerFacts) -> bool:
    return layer.index is None and layer.format is not None and layer.shares_with is None


class WorkerHooks:
    def __init__(self, worker: Any) -> None:
        self._worker = worker
        self._updates: WeightUpdates | None = None
        self._config = worker.vllm_config
        self._attention, self._recent_tokens = attention_mode(), recent_tokens()
        self._sampling_percent = sampling_percent()
        self._has_dummy_weights = self._config.load_config.load_format == "dummy"
        self._has_quantized_cache = is_quantised(self._config.cache_config.cache_dtype)
        require_real_weights(has_dummy_weights=self._has_dummy_weights)
        formats.prepare(self._config)
        model = self._config.model_config
        self._runtime = WorkerRuntime(
            engine=_ENGINE,
            engine_version=vllm.__version__,
            logger=logger,
            model_name=model.model,
            model_config=model.hf_config.to_dict(),
            profile_path=profile_path(),
            model_revision=model.revision,
        )
        setattr(worker, REPORT_METHOD, self._runtime.report)
        setattr(worker, LIMIT_METHOD, self._most_requests)
        setattr(worker, NEED_METHOD, lambda: (False, 0))  # until kvq follows its weights
        if self._can_follow(patches.START, "only writes the cache"):
            after(worker, "worker.load_model", self._after_load_model)
        elif self._has_quantized_cache and (is_profile_required() or self._needs_profile()):
            cause = patches.problem(patches.START, worker)
            raise InputError(f"kvq cannot apply a profile: {cause}. {REMEDY}")

    def _most_requests(self) -> int | None:
        return self._runtime.attention.most_requests() if self._runtime.attention else None

    def _needs_profile(self) -> bool:
        format = formats.CACHE_DTYPES.get(self._config.cache_config.cache_dtype)
        return bool(format and format.needs_profile)

    def _can_follow(self, feature: tuple[Patch, ...], otherwise: str) -> bool:
        cause = patches.problem(feature, self._worker)
        if cause and self._has_quantized_cache:
            self._runtime.warn(f"kvq {otherwise}, because {cause}. {REMEDY}")
        return cause is None

    def _after_load_model(self, *_: Any, **__: Any) -> None:
        worker, runtime = self._worker, self._runtime
        dtypes = [module.kv_cache_dtype for module in cached_layers(self._config).values()]
        self._has_quantized_cache |= any(map(is_quantised, dtypes))
        change = patches.problem(
            (*patches.COUNTING, *patches.WEIGHT_UPDATES, *patches.REFITS), worker
        )
        facts = StartFacts(
            has_quantized_cache=self._has_quantized_cache,
            needs_profile=self._needs_profile(),
            has_dummy_weights=self._has_dummy_weights,
            has_peers=has_peers(self._config),
            fit_unsupported_reason=fit_unsupported_reason(worker),
            refit_unsupported_reason=change or refit_unsupported_reason(worker),
            default_unsupported_reason=change or (LORA if self._config.lora_config else None),
        )
        self._startup = Startup(runtime, facts)
        self._may_refit = self._startup.fits_own and not (change or facts.has_peers)
        if not patches.problem(patches.MODEL_RUNS, worker):
            after(worker, "worker.set_kv_cache_layout", self._after_set_kv_cache_layout)
        if self._can_follow(patches.COUNTING, "counts the warm-up, and warns of no clipping"):
            after(worker, "worker.compile_or_warm_up_model", self._after_warm_up)
            around(worker, "worker.execute_model", self._execute_model)
        if self._can_follow(patches.WEIGHT_UPDATES, "does not follow weight updates or sleep"):
            self._updates = WeightUpdates(
                worker, runtime, functools.partial(self._live_model, is_serving=True)
            )
        if self._needs_profile():
            self._give_fp8_where_needed()
        if not self._startup.will_fit:
            self._attach()

    def _give_fp8_where_needed(self) -> None:
        layers = self._survey()
        for module, facts in layers.items():
            if isinstance(module.impl, AttentionImpl) and (
                cause := fp8_reason(facts, [*layers.values()])
            ):
                formats.give_fp8(module, self._config, cause)

    def _after_set_kv_cache_layout(self, *_: Any, **__: Any) -> None:
        """The first point at which a cache can be built. Nothing is compiled or measured yet."""
        self._startup.run(
            parallel_state.get_world_group,
            self._live_model,
            self._attach if self._startup.will_fit else lambda: None,
        )
        self._mark_compiled_graphs()

    def _after_warm_up(self, *_: Any, **__: Any) -> None:
        self._runtime.require_shaping_in_force()
        self._runtime.start_counting()
        if self._updates:
            self._updates.note_weights()

    def _execute_model(
        self, stock: Callable[..., Any], scheduler_output: Any, *args: Any, **options: Any
    ) -> Any:
        if scheduler_output.total_num_scheduled_tokens:
            if self._runtime.harm:  # A worker has no way to refuse one request.
                raise RuntimeError(f"kvq stops the engine: {self._runtime.harm}")
            self._runtime.before_step()
        return stock(scheduler_output, *args, **options)

    def _live_model(self, *, is_serving: bool = False) -> Any:
        from kvq_plugin.engines.vllm.live import VllmModel

        layers = {module: one for module, one in self._survey().items() if one.index is not None}
        return VllmModel(self._worker, self._facts(), layers, is_serving=is_serving)

    def _mark_compiled_graphs(self) -> None:
        layers = self._runtime.state.layers
        marks = {
            "kvq_shaping": ",".join(one.name for one in layers if one.transforms),
            "kvq_attention": ",".join(
                one.name for one in layers if not one.attention_fallback_reason
            ),
        }
        if self._has_quantized_cache:
            models = filter(None, (self._worker.get_model(), self._draft_model()))
            compile_cache.mark(self._config, models, marks)

    def _survey(self) -> dict[Any, LayerFacts]:
        modules = cached_layers(self._config)
        # A draft model's layers are registered too, but are not part of the served model.
        served = dict.fromkeys(modules.values(), Place(""))
        if self._has_quantized_cache or self._startup.will_fit:
            served = self._places(self._worker.get_model(), modules)
        places = served
        if draft_profile_path() and (draft := self._draft_model()):
            places = self._places(draft, modules) | served
        channels = channels_of(places)
        attention_problem = patches.problem(patches.ATTENTION, self._worker)
        return {
            module: facts_of(
                name,
                module,
                self._config,
                self._shard(name, module, places.get(module)),
                channels.get(module, EngineChannels()),
                is_draft=module not in served,
                attention_problem=attention_problem,
            )
            for name, module in modules.items()
        }

    def _attach(self) -> None:
        runtime, parallel = self._runtime, self._config.parallel_config
        device = self._worker.device or torch.device("cpu")
        layers = [
            VllmLayer(module, facts, self._config) for module, facts in self._survey().items()
        ]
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
        if runtime.attention:
            window.follow(self._worker, runtime)
        announce(
            runtime.state,
            logger,
            has_quantized_cache=self._has_quantized_cache,
            tested=TESTED_VERSIONS,
            is_probed=self._startup.knows_model,
        )
        if path := draft_profile_path():
            self._attach_draft(drafts, device, path)
        if has_peers(self._config):
            require_agreed_profile(runtime, has_quantized_cache=self._has_quantized_cache)
        self._mark_compiled_graphs()

    def _attach_draft(self, layers: list[VllmLayer], device: torch.device, path: Path) -> None:
        state, speculation = self._runtime.state, self._config.speculative_config
        if not layers:
            # Only the last stage of a pipeline has the draft model.
            if speculation is None or parallel_state.get_pp_group().is_last_rank:
                self._runtime.warn(NO_DRAFT)
            return
        model = speculation.draft_model_config
        draft = replace(
            self._facts(),
            config=model.hf_config.to_dict(),
            max_model_len=min(model.max_model_len, self._config.model_config.max_model_len),
            stage=None,
            has_own_profile=False,
            profile_is_optional=False,
            may_refit=False,
        )
        self._runtime.attach_draft(draft, layers, device, path)
        announce_draft(state, logger)

    def _draft_model(self) -> Any:
        speculates = self._config.speculative_config is not None
        return self._worker.model_runner.get_draft_model() if speculates else None

    def _facts(self) -> WorkerFacts:
        scheduler = self._config.scheduler_config
        return WorkerFacts(
            engine=_ENGINE,
            config=self._runtime.model_config,
            max_model_len=self._config.model_config.max_model_len,
            has_quantized_cache=self._has_quantized_cache,
            stage=self._stage(cached_layers(self._config)),
            has_own_profile=fits_own_profile(),
            profile_is_optional=is_profile_default(),
            may_refit=self._may_refit,
            attention=self._attention,
            recent_tokens=self._recent_tokens,
            may_lengthen_window=may_lengthen_window(),
            may_limit_requests=admission.may_limit(self._config),
            sampling_percent=self._sampling_percent,
            max_requests=scheduler.max_num_seqs,
            batch_tokens=scheduler.max_num_batched_tokens,
            decode_tokens=decode_tokens(self._config),
        )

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
        if model.model_arch_config.per_layer_overrides and place and numbers:
            return int(model.model_arch_config[numbers[0]].total_num_kv_heads)
        return int(model.get_total_num_kv_heads())
