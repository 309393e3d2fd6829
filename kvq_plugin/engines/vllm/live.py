"""Runs requests through a vLLM worker that is not serving any, as its own warm-up does."""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor
from vllm import SamplingParams
from vllm.config import set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.v1.core.kv_cache_config_builder import get_kv_cache_config_builder
from vllm.v1.core.kv_cache_planning import get_kv_cache_groups_from_builder
from vllm.v1.core.sched.output import CachedRequestData, NewRequestData, SchedulerOutput
from vllm.v1.worker.gpu import cudagraph_utils, model_runner, warmup

from kvq_plugin.engines.live.checkpoint import Checkpoint
from kvq_plugin.engines.live.model import LiveLayer, LiveModel, Run, Step
from kvq_plugin.engines.patch import replaced
from kvq_plugin.engines.vllm.attention import softmax_of
from kvq_plugin.engines.vllm.latent import absorbed
from kvq_plugin.fit.absmax import SEQUENCE_TOKENS
from kvq_plugin.runtime.facts import LayerFacts, WorkerFacts
from kvq_plugin.shaping.latent import rows_of

_REQUEST_ID = "kvq"  # A request that comes again replaces itself.


class VllmModel(LiveModel):
    def __init__(
        self, worker: Any, facts: WorkerFacts, layers: Mapping[Any, LayerFacts], *, is_serving: bool
    ) -> None:
        """One that `is_serving` has its cache and its graphs already."""
        super().__init__(
            facts,
            _checkpoint(worker.vllm_config),
            [LiveLayer(module, own, softmax_of(module)) for module, own in layers.items()],
            world=parallel_state.get_world_group(),
            tensor_group=parallel_state.get_tp_group(),
        )
        self._worker, self._runner, self._is_serving = worker, worker.model_runner, is_serving
        self.longest_run: int = min(facts.batch_tokens, self.context, SEQUENCE_TOKENS)

    @contextmanager
    def requests(self, longest: int | None = None, texts: int = 1) -> Iterator[Run]:
        runner, longest = self._runner, longest or self.longest_run
        with ExitStack() as stack:
            stack.enter_context(set_current_vllm_config(runner.vllm_config))
            # Small functions of the model would otherwise take seconds to compile.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            cache = self._borrowed_cache if self._is_serving else self._own_cache
            stack.enter_context(cache(longest, texts))
            # Only now, because the cache's set-up asks whether the model is compiled.
            for module in runner.get_model().modules():
                if hasattr(module, "do_not_compile"):
                    stack.enter_context(replaced(module, "do_not_compile", True))
            finished = SchedulerOutput.make_empty()
            finished.finished_req_ids = {_REQUEST_ID}
            stack.callback(self._execute, finished)
            yield functools.partial(self._run_step, longest)

    def intercept(
        self, layer: LiveLayer, stock: Callable[..., Any], *args: Any, **options: Any
    ) -> Any:
        # MLA's last two are the latent and its rotary part, which are cached as one row.
        named = (("query", "q"), ("key", "kv_c_normed"), ("value", "k_pe"))
        query, key, value = (
            args[at] if at < len(args) else options.get(names[layer.facts.is_mla])
            for at, names in enumerate(named)
        )
        assert query is not None
        if layer.facts.is_mla and key is not None and value is not None:
            rows, module = rows_of(key, value, None), layer.module
            if layer.is_plain:
                found = self.observe(layer, absorbed(module, query), rows, key)
                by_head = found.unflatten(1, (module.num_heads, -1))
                return torch.einsum("thl,hlc->thc", by_head, module.W_UV).flatten(1)
            query = key = value = rows
        output = self.observe(layer, query, key, value)
        return output if layer.is_plain else stock(*args, **options)

    @contextmanager
    def _own_cache(self, longest: int, texts: int) -> Iterator[None]:
        """A hybrid model's other layers keep their state in it."""
        runner, config = self._runner, self._runner.vllm_config
        builder = get_kv_cache_config_builder(config)
        groups = get_kv_cache_groups_from_builder(
            builder, config, runner.get_kv_cache_layer_configs()
        )
        blocks = 1 + texts * sum(self._block_counts(longest, groups))
        cache = builder.get_kv_cache_config_from_groups(config, groups, num_blocks=blocks)
        try:
            runner.initialize_kv_cache(cache, is_profiling=True)
            runner.cache_config.num_gpu_blocks = cache.num_blocks
            yield
        finally:
            cudagraph_utils._teardown_profiling_state(runner)

    @contextmanager
    def _borrowed_cache(self, longest: int, texts: int) -> Iterator[None]:
        """The first blocks of the one that serves, which get their contents back."""
        runner, config = self._runner, self._runner.kv_cache_config
        blocks = 1 + texts * sum(self._block_counts(longest, config.kv_cache_groups))
        parts = [one[: len(one) // config.num_blocks * blocks] for one in runner.kv_caches]
        saved = [part.to("cpu", copy=True) for part in parts]
        dispatch = model_runner.dispatch_cg_and_sync_dp
        runner.kv_connector.set_disabled(True)
        try:
            with replaced(
                model_runner,
                "dispatch_cg_and_sync_dp",
                lambda *args, **options: dispatch(*args, **options | {"need_eager": True}),
            ):
                yield
        finally:
            runner.kv_connector.set_disabled(False)
            with torch.inference_mode():
                for part, contents in zip(parts, saved, strict=True):
                    part.copy_(contents)

    def _block_counts(self, tokens: int, groups: list[Any]) -> list[int]:
        count = warmup._warmup_block_counter(self._runner)
        return [count(tokens, group) for group in groups]

    def _run_step(
        self, longest: int, step: Step, tokens: list[int], positions: Tensor | None = None
    ) -> None:
        runner, scheduled = self._runner, SchedulerOutput.make_empty()
        if step.is_new_request:
            scheduled.scheduled_new_reqs = [self._new_request(longest, step, tokens)]
        else:
            cached = scheduled.scheduled_cached_reqs = CachedRequestData.make_empty()
            cached.req_ids, cached.num_computed_tokens = [_REQUEST_ID], [step.first]
            cached.new_block_ids, cached.num_output_tokens = [None], [0]
        scheduled.num_scheduled_tokens = {_REQUEST_ID: step.end - step.first}
        scheduled.total_num_scheduled_tokens = step.end - step.first
        prepare = runner.model_state.prepare_inputs

        # The slots and the attention's metadata are settled by then, so only RoPE sees these.
        def at_positions(batch: Any, *args: Any, **options: Any) -> Any:
            inputs = prepare(batch, *args, **options)
            if positions is not None:
                inputs.get("positions", batch.positions)[..., : len(positions)] = positions
            return inputs

        with replaced(runner.model_state, "prepare_inputs", at_positions):
            self._execute(scheduled)
        # Sampling would have done this.
        states = runner.req_states
        states.num_computed_tokens.gpu[states.req_id_to_index[_REQUEST_ID]] = step.end

    def _new_request(self, longest: int, step: Step, tokens: list[int]) -> Any:
        groups = self._runner.kv_cache_config.kv_cache_groups
        # Block 0 is the null block.
        first = 1 + step.text * sum(self._block_counts(longest, groups))
        ends = accumulate(self._block_counts(len(tokens), groups), initial=first)
        return NewRequestData(
            req_id=_REQUEST_ID,
            prompt_token_ids=tokens,
            prefill_token_ids=tokens,
            mm_features=[],
            sampling_params=SamplingParams(max_tokens=1, temperature=0),
            pooling_params=None,
            block_ids=tuple(list(range(*span)) for span in pairwise(ends)),
            num_computed_tokens=step.first,
            lora_request=None,
        )

    def _execute(self, step: Any) -> None:
        self._worker.execute_model(step)
        self._runner.execute_model_state = None  # Nothing is sampled.
        torch.accelerator.synchronize()  # The next step reuses the host's staging buffers.


def _checkpoint(config: Any) -> Checkpoint:
    model, loading = config.model_config, config.load_config
    return Checkpoint(
        name=model.model,
        revision=model.revision,
        download_dir=loading.download_dir,
        tokenizer_name=model.tokenizer,
        tokenizer_revision=model.tokenizer_revision,
        trust_remote_code=model.trust_remote_code,
        dtype=model.dtype,
        quantization=model.quantization,
        load_format=loading.load_format,
    )
