"""A vLLM engine, with a method for each thing that the suites time."""

import os
import random
import time
from collections.abc import Mapping
from typing import Any
from unittest import mock

import torch

from kvq_plugin.bench.timing import Timing, time_calls
from kvq_plugin.engines.vllm import REPORT_METHOD
from kvq_plugin.runtime.merge import merge_reports
from kvq_plugin.runtime.snapshot import LayerStatus

_WARM_UP_STEPS = 4


class TimedEngine:
    def __init__(self, arguments: Mapping[str, Any]) -> None:
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        from vllm import LLM

        self._llm = LLM(**arguments)
        self._engine = self._llm.llm_engine
        self._vocabulary = range(self._engine.model_config.get_vocab_size())
        self._random = random.Random(0)
        self._running: list[str] = []
        self._layers = self._engine.vllm_config.compilation_config.static_forward_context.values()

    def kvq_layers(self) -> list[LayerStatus]:
        """Empty if kvq is off."""
        if not self._llm.collective_rpc(lambda worker: hasattr(worker, REPORT_METHOD))[0]:
            return []
        return merge_reports(self._llm.collective_rpc(REPORT_METHOD)).status.layers

    def capacity(self) -> int:
        """In tokens."""
        cache = self._engine.vllm_config.cache_config
        return int(cache.num_gpu_blocks * cache.block_size)

    def start_decoding(self, requests: int, context: int) -> None:
        """Returns once every request has finished its prefill."""
        for _ in range(requests):
            self._running.append(name := f"{self._random.random()}")
            self._engine.add_request(name, self._prompt(context), self._sampling(None))
        started: set[str] = set()
        while len(started) < requests:
            started.update(output.request_id for output in self._engine.step())

    def decode(self, steps: int) -> float:
        """Tokens a second."""
        # Refills the asynchronous scheduler's pipeline, which drained while the engine idled.
        for _ in range(_WARM_UP_STEPS):
            self._engine.step()
        start, tokens = time.perf_counter(), 0
        for _ in range(steps):
            tokens += len(self._engine.step())
        if tokens < (steps - 1) * len(self._running):
            raise RuntimeError("the engine did not decode every request in every step")
        return tokens / (time.perf_counter() - start)

    def attention(self, rows: int) -> Timing:
        """Replays the first layer's attention in a decode step of an eager engine."""
        impl = next(iter(self._layers)).impl
        with mock.patch.object(impl, "forward", wraps=impl.forward) as spy:
            self.decode(1)
        arguments, options = spy.call_args
        with torch.inference_mode():
            calls = {"": lambda _: impl.forward(*arguments, **options)}
            return time_calls(calls, sets=1, rows=rows)[""]

    def stop_decoding(self) -> None:
        self._engine.abort_request(self._running)
        self._running = []

    def prefill(self, requests: int, cached: int, new: int) -> float:
        """New tokens a second."""
        # The same in every round, so that only the first has to prefill them.
        prefixes = [
            random.Random(one).choices(self._vocabulary, k=cached) for one in range(1, requests + 1)
        ]
        if cached:
            self._generate([{"prompt_token_ids": one} for one in prefixes])
        prompts = [{"prompt_token_ids": one + self._tokens(new)} for one in prefixes]
        start = time.perf_counter()
        replies = self._generate(prompts)
        seconds = time.perf_counter() - start
        if any(reply.num_cached_tokens != cached for reply in replies):
            raise RuntimeError("the engine did not find the prefixes in its cache")
        return requests * new / seconds

    def serve(self, requests: int, prompt: int, new: int) -> float:
        """New tokens a second, from the first request's start to the last one's end."""
        return self.complete(requests, prompt, new) * new / (prompt + new)

    def complete(self, requests: int, prompt: int, new: int, polls_per_second: int = 0) -> float:
        """Prompt and new tokens a second. A poll reads the worker's counters between two steps."""
        prompts = [self._prompt(prompt) for _ in range(requests)]
        start, polls = time.perf_counter(), 0
        for one in prompts:
            self._engine.add_request(f"{self._random.random()}", one, self._sampling(new))
        while self._engine.has_unfinished_requests():
            self._engine.step()
            if polls < (time.perf_counter() - start) * polls_per_second:
                self._llm.collective_rpc(REPORT_METHOD)
                polls += 1
        return requests * (prompt + new) / (time.perf_counter() - start)

    def _generate(self, prompts: list[Any]) -> Any:
        return self._llm.generate(prompts, self._sampling(1), use_tqdm=False)

    def _tokens(self, count: int) -> list[int]:
        return self._random.choices(self._vocabulary, k=count)

    def _prompt(self, count: int) -> dict[str, list[int]]:
        return {"prompt_token_ids": self._tokens(count)}

    @staticmethod
    def _sampling(tokens: int | None) -> Any:
        from vllm import SamplingParams
        from vllm.sampling_params import RequestOutputKind

        kind = RequestOutputKind.FINAL_ONLY if tokens else RequestOutputKind.DELTA
        return SamplingParams(
            temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False, output_kind=kind
        )
