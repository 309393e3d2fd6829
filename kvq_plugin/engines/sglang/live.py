"""Runs requests through an SGLang worker between its steps, as SGLang's own probes do."""

from array import array
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from sglang.srt.managers.req import Req
from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.managers.scheduler_components import post_capture_transient
from sglang.srt.mem_cache.static_kv_storage import kv_storage_of
from sglang.srt.model_executor.forward_batch_info import ForwardBatch, PPProxyTensors
from sglang.srt.model_executor.runner.eager_runner import EagerRunner
from sglang.srt.runtime_context import get_parallel
from sglang.srt.sampling.sampling_params import SamplingParams
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm
from torch import Tensor

from kvq_plugin.engines.live.checkpoint import Checkpoint
from kvq_plugin.engines.live.model import LiveLayer, LiveModel, Run, Step
from kvq_plugin.engines.patch import replaced
from kvq_plugin.engines.sglang import survey
from kvq_plugin.engines.sglang.latent import parts_of
from kvq_plugin.engines.sglang.layer import softmax_of
from kvq_plugin.shaping.latent import rows_of


class SglangModel(LiveModel):
    def __init__(self, runner: Any, tree_cache: Any = None) -> None:
        """A worker that serves already has a `tree_cache`, whose prefixes may fill the pool."""
        layers = [
            LiveLayer(module, facts, softmax_of(module, facts))
            for (module, *_), facts in survey.layers_of(runner)
        ]
        ranks = get_parallel()
        super().__init__(
            survey.worker_facts(runner),
            _checkpoint(runner),
            layers,
            world=ranks.world_group,
            tensor_group=ranks.attn_tp_group,
        )
        self._runner, self._tree_cache = runner, tree_cache
        self._storage = kv_storage_of(runner.req_to_token_pool, runner.token_to_kv_pool_allocator)
        self._batch: Any = None  # of the request that is running
        self._slots: dict[int, Tensor] = {}  # by text
        self.longest_run = min(
            self.ranks.gather(runner.token_to_kv_pool_allocator.available_size())
        )

    @contextmanager
    def requests(self, longest: int | None = None, texts: int = 1) -> Iterator[Run]:
        runner = self._runner
        eager = (
            runner.eager_runner
            if self._tree_cache is not None
            else EagerRunner(runner, run_warmup=False)
        )
        without_graphs = {
            "eager_runner": eager,
            "prefill_cuda_graph_runner": None,
            "decode_cuda_graph_runner": None,
        }
        with ExitStack() as stack, runner.model_context(), torch.no_grad():
            for name, value in without_graphs.items():
                stack.enter_context(replaced(runner, name, value))
            for owner in survey.latent_owners(runner.model).values():
                absorbing = partial(_absorbing, owner.dispatch_attn_forward_method)
                stack.enter_context(replaced(owner, "dispatch_attn_forward_method", absorbing))
            try:
                yield self._run_step
            finally:
                self._end_request()
                while self._slots:
                    self._storage.free_tokens(self._slots.popitem()[1])
        if runner.device == "cuda":
            torch.cuda.empty_cache()

    def intercept(
        self,
        layer: LiveLayer,
        stock: Callable[..., Any],
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        forward_batch: Any,
        save_kv_cache: bool = True,
        key_value_num_tokens: int | None = None,
        positions: Tensor | None = None,
        **options: Any,
    ) -> Any:
        if layer.facts.is_mla and layer.is_plain and k is not None:
            rotary_parts = (options.get("q_rope"), options.get("k_rope"))
            query, latent, rotary = parts_of(layer.module, q, k, *rotary_parts)
            return self.observe(layer, query, rows_of(latent, rotary, None), latent)
        if positions is not None:
            q, k = layer.module.rotary_emb(positions, q, k)
        is_plain_call = all(one is None or name == "sinks" for name, one in options.items())
        may_be_shaped = is_plain_call and save_kv_cache
        output = self.observe(layer, q, k, v, options.get("sinks"), may_be_shaped=may_be_shaped)
        if layer.is_plain and is_plain_call:
            return output
        return stock(q, k, v, forward_batch, save_kv_cache, key_value_num_tokens, **options)

    def _run_step(self, step: Step, tokens: list[int], positions: Tensor | None = None) -> None:
        runner, stages = self._runner, get_parallel().pp_group
        batch = self._schedule(step, tokens)
        new, earlier = batch.out_cache_loc, self._slots.get(step.text)
        self._slots[step.text] = new.clone() if earlier is None else torch.cat([earlier, new])
        runner.sampling_params_pool.write(batch.reqs)
        post_capture_transient._prepare_launch(batch, runner)
        batch.input_ids = torch.tensor(tokens[step.first : step.end], device=batch.device)
        batch.prefill_input_ids_cpu = None
        inputs = ForwardBatch.init_new(batch, runner, return_hidden_states_before_norm=False)
        if positions is not None:
            inputs.kvq_requests = ()  # PyTorch attends, so it needs no recent window.
            inputs.positions[: len(positions)] = positions
            if inputs.mrope_positions is not None:
                inputs.mrope_positions[:, : len(positions)] = positions
        received = None if stages.is_first_rank else PPProxyTensors(stages.recv_tensor_dict())
        output = runner.forward(inputs, pp_proxy_tensors=received).logits_output
        if not stages.is_last_rank:
            stages.send_tensor_dict(output.tensors)

    def _schedule(self, step: Step, tokens: list[int]) -> Any:
        runner = self._runner
        if step.is_new_request:
            self._end_request()
            if step.first == 0 and step.text in self._slots:
                self._storage.free_tokens(self._slots.pop(step.text))
            request = Req(
                rid="kvq",
                origin_input_text="",
                origin_input_ids=array("q", tokens),
                sampling_params=SamplingParams(temperature=0, max_new_tokens=1),
            )
            request.full_untruncated_fill_ids = request.origin_input_ids
            request.logprob_start_len = -1
        elif step.end - step.first == 1:
            self._batch.prepare_for_decode()
            return self._batch
        else:
            (request,) = self._batch.reqs
        request.prefix_len, request.extend_end = step.first, step.end
        pools = {
            "req_to_token_pool": runner.req_to_token_pool,
            "token_to_kv_pool_allocator": runner.token_to_kv_pool_allocator,
        }
        prefixes = post_capture_transient._ProbeTreeCache(
            page_size=runner.token_to_kv_pool_allocator.page_size,
            device=runner.device,
            prefix_device_indices=lambda _: self._slots[step.text],
            **pools,
        )
        if self._tree_cache is not None:
            prefixes.evict_for_alloc = self._tree_cache.evict_for_alloc
        self._batch = ScheduleBatch.init_new(
            reqs=[request],
            tree_cache=prefixes,
            model_config=runner.model_config,
            spec_algorithm=SpeculativeAlgorithm.NONE,
            **pools,
        )
        self._batch.prepare_for_extend()
        return self._batch

    def _end_request(self) -> None:
        """Its tokens stay in the cache."""
        batch, self._batch = self._batch, None
        for request in batch.reqs if batch is not None else ():
            if request.kv.holds_mamba:
                batch.token_to_kv_pool_allocator.state.release(batch.req_to_token_pool, request)
            if request.kv.holds_kv:
                self._storage.release_row(request)


def _absorbing(choose: Callable[[Any], Any], step: Any) -> Any:
    """The model's other way to prefill shows neither absorbed Q nor the latent."""
    return type(choose(step)).MLA


def _checkpoint(runner: Any) -> Checkpoint:
    config, flags = runner.model_config, runner.server_args
    return Checkpoint(
        name=config.model_path,
        revision=flags.revision,
        download_dir=flags.download_dir,
        tokenizer_name=flags.tokenizer_path or config.model_path,
        tokenizer_revision=flags.revision,
        trust_remote_code=flags.trust_remote_code,
        dtype=config.dtype,
        quantization=config.quantization,
        load_format=flags.load_format,
    )
