"""Runs requests through an SGLang worker before it has a scheduler, as SGLang's own probes do."""

from array import array
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from sglang.srt.managers.req import Req
from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.managers.scheduler_components import post_capture_transient
from sglang.srt.model_executor.forward_batch_info import ForwardBatch, PPProxyTensors
from sglang.srt.model_executor.runner.eager_runner import EagerRunner
from sglang.srt.runtime_context import get_parallel
from sglang.srt.sampling.sampling_params import SamplingParams
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm
from torch import Tensor

from kvq_plugin.engines.live.checkpoint import Checkpoint
from kvq_plugin.engines.live.model import LiveLayer, LiveModel, Request, replaced
from kvq_plugin.engines.sglang import survey
from kvq_plugin.runtime.facts import WorkerFacts
from kvq_plugin.runtime.reader import Softmax


class SglangModel(LiveModel):
    def __init__(self, runner: Any, worker: WorkerFacts) -> None:
        layers = []
        for modules, facts in survey.layers_of(runner):
            own = modules[0]
            softmax = Softmax(own.scaling, facts.sliding_window, own.logit_cap or None, None)
            layers.append(LiveLayer(own, facts, softmax))
        ranks = get_parallel()
        super().__init__(
            worker,
            _checkpoint(runner),
            layers,
            world=ranks.world_group,
            tensor_group=ranks.attn_tp_group,
        )
        self._runner = runner
        self.longest_run = min(
            self.ranks.gather(runner.token_to_kv_pool_allocator.available_size())
        )

    @contextmanager
    def requests(self) -> Iterator[Request]:
        runner = self._runner
        before_capture = {
            "eager_runner": EagerRunner(runner, run_warmup=False),
            "prefill_cuda_graph_runner": None,
            "decode_cuda_graph_runner": None,
        }
        with ExitStack() as stack, runner.model_context(), torch.no_grad():
            for name, value in before_capture.items():
                stack.enter_context(replaced(runner, name, value))
            yield self._prefill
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
        if positions is not None:
            q, k = layer.module.rotary_emb(positions, q, k)
        output = self.observe(layer, q, k, v, options.get("sinks"))
        if layer.is_plain and all(one is None or name == "sinks" for name, one in options.items()):
            return output
        return stock(q, k, v, forward_batch, save_kv_cache, key_value_num_tokens, **options)

    def _prefill(self, tokens: list[int], positions: Tensor) -> None:
        runner, stages = self._runner, get_parallel().pp_group
        try:
            step = self._step(tokens)
            step.positions[: len(tokens)] = positions
            if step.mrope_positions is not None:
                step.mrope_positions[:, : len(tokens)] = positions
            received = None if stages.is_first_rank else PPProxyTensors(stages.recv_tensor_dict())
            output = runner.forward(step, pp_proxy_tensors=received).logits_output
            if not stages.is_last_rank:
                stages.send_tensor_dict(output.tensors)
        finally:
            runner.req_to_token_pool.clear()
            runner.token_to_kv_pool_allocator.clear()

    def _step(self, tokens: list[int]) -> Any:
        runner = self._runner
        request = Req(
            rid="kvq",
            origin_input_text="",
            origin_input_ids=array("q", tokens),
            sampling_params=SamplingParams(temperature=0, max_new_tokens=1),
        )
        request.full_untruncated_fill_ids = request.origin_input_ids
        request.logprob_start_len, request.extend_end = -1, len(tokens)
        pools = {
            "req_to_token_pool": runner.req_to_token_pool,
            "token_to_kv_pool_allocator": runner.token_to_kv_pool_allocator,
        }
        no_prefixes = post_capture_transient._ProbeTreeCache(
            page_size=runner.token_to_kv_pool_allocator.page_size, device=runner.device, **pools
        )
        batch = ScheduleBatch.init_new(
            reqs=[request],
            tree_cache=no_prefixes,
            model_config=runner.model_config,
            spec_algorithm=SpeculativeAlgorithm.NONE,
            **pools,
        )
        batch.prepare_for_extend()
        runner.sampling_params_pool.write([request])
        post_capture_transient._prepare_launch(batch, runner)
        if batch.input_ids is None:
            batch.input_ids = batch.prefill_input_ids_cpu.to(batch.device)
            batch.prefill_input_ids_cpu = None
        step = ForwardBatch.init_new(batch, runner, return_hidden_states_before_norm=False)
        step.kvq_requests = ()  # It needs no recent window.
        return step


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
        has_random_weights=flags.load_format == "dummy",
    )
