"""Sends a workload to live servers. A recording holds each reply from the moment that it comes."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from kvq_plugin.errors import InputError
from kvq_plugin.evaluate.compare.client import Client
from kvq_plugin.evaluate.compare.recording import Recording

T = TypeVar("T")
MOST_FAILURES_IN_A_ROW = 8


class Side:
    def __init__(self, client: Client, recording: Recording) -> None:
        self.client, self.recording = client, recording
        self._failures = 0

    async def ask_cases(self, on_done: Callable[[], None]) -> None:
        recording = self.recording
        cases = iter(enumerate(recording.workload.cases))

        async def ask_in_turn() -> None:
            for index, case in cases:
                if self._failures < MOST_FAILURES_IN_A_ROW:
                    asked = self.client.decode(recording.model, case.prompt, case.new_tokens)
                    recording.replies[index] = await self._noting_failure(asked)
                on_done()

        await asyncio.gather(*(ask_in_turn() for _ in range(recording.workload.concurrency)))

    async def time_round(self, *, is_kept: bool) -> None:
        workload = self.recording.workload
        prefill, decode = await self._timed(1), await self._timed(workload.new_tokens)
        if is_kept and prefill and decode:
            self.recording.prompt_rates.append(workload.concurrency * workload.length / prefill[1])
            self.recording.output_rates.append(decode[0] / decode[1])

    async def _timed(self, new_tokens: int) -> tuple[int, float] | None:
        """The tokens that came, and the seconds. The prompts are new, so no cache has them."""
        if self._failures >= MOST_FAILURES_IN_A_ROW:
            return None
        model, workload = self.recording.model, self.recording.workload
        tokens = [token for case in workload.cases for token in case.prompt]
        prompts = [random.choices(tokens, k=workload.length) for _ in range(workload.concurrency)]
        began = time.perf_counter()
        asked = (self.client.count_decoded(model, prompt, new_tokens) for prompt in prompts)
        counts = await asyncio.gather(*map(self._noting_failure, asked))
        return None if None in counts else (sum(filter(None, counts)), time.perf_counter() - began)

    async def _noting_failure(self, request: Awaitable[T]) -> T | None:
        try:
            reply = await request
        except InputError as error:
            errors, self._failures = self.recording.errors, self._failures + 1
            errors[str(error)] = errors.get(str(error), 0) + 1
            return None
        self._failures = 0
        return reply


async def run(sides: Sequence[Side], on_progress: Callable[[float], None]) -> None:
    """One server at a time, because they may share a machine."""
    workload, done = sides[0].recording.workload, 0
    rounds = workload.rounds + bool(workload.rounds)  # The first only warms up.

    def advance(requests: int = 1) -> None:
        nonlocal done
        done += requests
        on_progress(done / len(sides) / (len(workload.cases) + 2 * rounds * workload.concurrency))

    for side in sides:
        await side.ask_cases(advance)
    for index in range(rounds):
        for side in sides:
            await side.time_round(is_kept=index > 0)
            advance(2 * workload.concurrency)
