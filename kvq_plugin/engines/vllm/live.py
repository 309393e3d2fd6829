"""Runs requests through a vLLM worker before it has a cache, as vLLM's own warm-up does."""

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
from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput
from vllm.v1.worker.gpu import cudagraph_utils, warmup

from kvq_plugin.engines.live.checkpoint import Checkpoint
from kvq_plugin.engines.live.model import LiveLayer, LiveModel, Request, replaced
from kvq_plugin.fit.absmax import SEQUENCE_TOKENS
from kvq_plugin.runtime.facts import LayerFacts, WorkerFacts
from kvq_plugin.runtime.reader import Softmax

_REQUEST_ID = "kvq"  # A request that comes again replaces itself.


class VllmModel(LiveModel):
    def __init__(self, worker: Any, facts: WorkerFacts, layers: Mapping[Any, LayerFacts]) -> None:
        super().__init__(
            facts,
            _checkpoint(worker.vllm_config),
            [LiveLayer(module, own, _softmax(module)) for module, own in layers.items()],
            world=parallel_state.get_world_group(),
            tensor_group=parallel_state.get_tp_group(),
        )
        self._worker, self._runner = worker, worker.model_runner
        self.longest_run = self._longest = min(facts.batch_tokens, self.context, SEQUENCE_TOKENS)

    @contextmanager
    def requests(self) -> Iterator[Request]:
        runner = self._runner
        with ExitStack() as stack:
            stack.enter_context(set_current_vllm_config(runner.vllm_config))
            self._allocate_cache()
            # Only now, because the cache's set-up asks whether the model is compiled.
            for module in runner.get_model().modules():
                if hasattr(module, "do_not_compile"):
                    stack.enter_context(replaced(module, "do_not_compile", True))
            yield self._prefill
            finished = SchedulerOutput.make_empty()
            finished.finished_req_ids = {_REQUEST_ID}
            self._execute(finished)
        cudagraph_utils._teardown_profiling_state(runner)

    def intercept(
        self, layer: LiveLayer, stock: Callable[..., Any], *args: Any, **options: Any
    ) -> Any:
        # MLA's last two are the latent and its rotary part, which are cached as one row.
        named = (("query", "q"), ("key", "kv_c_normed"), ("value", "k_pe"))
        query, key, value = (
            args[at] if at < len(args) else options.get(names[layer.facts.is_mla])
            for at, names in enumerate(named)
        )
        if layer.facts.is_mla and key is not None and value is not None:
            query = key = value = torch.cat([key.flatten(1), value.flatten(1)], dim=1)
        assert query is not None
        output = self.observe(layer, query, key, value)
        return output if layer.is_plain else stock(*args, **options)

    def _allocate_cache(self) -> None:
        """For one request. A hybrid model's other layers keep their state in it."""
        runner, config = self._runner, self._runner.vllm_config
        builder = get_kv_cache_config_builder(config)
        groups = get_kv_cache_groups_from_builder(
            builder, config, runner.get_kv_cache_layer_configs()
        )
        count = warmup._warmup_block_counter(runner)
        blocks = 1 + sum(count(self._longest, group) for group in groups)
        cache = builder.get_kv_cache_config_from_groups(config, groups, num_blocks=blocks)
        runner.initialize_kv_cache(cache, is_profiling=True)
        runner.cache_config.num_gpu_blocks = cache.num_blocks

    def _prefill(self, tokens: list[int], positions: Tensor) -> None:
        runner = self._runner
        count, prepare = warmup._warmup_block_counter(runner), runner.model_state.prepare_inputs
        counts = (count(len(tokens), group) for group in runner.kv_cache_config.kv_cache_groups)
        ends = accumulate(counts, initial=1)  # Block 0 is the null block.
        step = SchedulerOutput.make_empty()
        step.scheduled_new_reqs = [
            NewRequestData(
                req_id=_REQUEST_ID,
                prompt_token_ids=tokens,
                prefill_token_ids=tokens,
                mm_features=[],
                sampling_params=SamplingParams(max_tokens=1, temperature=0),
                pooling_params=None,
                block_ids=tuple(list(range(*span)) for span in pairwise(ends)),
                num_computed_tokens=0,
                lora_request=None,
            )
        ]
        step.num_scheduled_tokens = {_REQUEST_ID: len(tokens)}
        step.total_num_scheduled_tokens = len(tokens)

        # The slots and the attention's metadata are settled by then, so only RoPE sees these.
        def at_positions(batch: Any, *args: Any) -> Any:
            inputs = prepare(batch, *args)
            inputs.get("positions", batch.positions)[..., : len(tokens)] = positions
            return inputs

        with replaced(runner.model_state, "prepare_inputs", at_positions):
            self._execute(step)

    def _execute(self, step: Any) -> None:
        self._worker.execute_model(step)
        self._runner.execute_model_state = None  # Nothing is sampled.
        torch.accelerator.synchronize()  # The next step reuses the host's staging buffers.


def _softmax(module: Any) -> Softmax:
    impl = getattr(module.impl, "writing_impl", module.impl)
    return Softmax(
        impl.scale,
        getattr(module, "sliding_window", None),
        getattr(impl, "logits_soft_cap", None) or None,
        getattr(impl, "sinks", None),
    )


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
        has_random_weights=loading.load_format == "dummy",
    )
