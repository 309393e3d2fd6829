"""Keeps a vLLM worker's scales and profile right through weight updates and sleep."""

from collections.abc import Callable, Iterable
from typing import Any

from kvq_plugin.engines.vllm.patches import after
from kvq_plugin.engines.vllm.survey import fit_unsupported_reason
from kvq_plugin.engines.weight_updates import probe_update
from kvq_plugin.runtime.worker import WorkerRuntime

_WEIGHTS, _CACHE = "weights", "kv_cache"


class WeightUpdates:
    def __init__(self, worker: Any, runtime: WorkerRuntime, live: Callable[[], Any]) -> None:
        self._worker, self._runtime, self._live = worker, runtime, live
        self._asleep: set[str] = set()
        self._is_probe_due = False
        after(worker, "worker.reload_weights", self._updated)
        after(worker, "worker.finish_weight_update", self._updated)
        after(worker, "worker.sleep", lambda *_, **__: self._asleep.update((_WEIGHTS, _CACHE)))
        after(worker, "worker.discard", lambda tags, *_, **__: self._asleep.update(tags))
        after(worker, "worker.wake_up", self._woke)

    def _updated(self, *_: Any, **__: Any) -> None:
        self._runtime.adopt_scales()
        self._is_probe_due = True
        self._probe_if_awake()

    def _woke(self, tags: Iterable[str] | None = None, *_: Any, **__: Any) -> None:
        self._asleep.difference_update(set(self._asleep) if tags is None else tags)
        # The scales share the weights' memory, which must not be touched while it is unmapped.
        if _WEIGHTS not in self._asleep:
            self._runtime.restore_scales()
        self._probe_if_awake()

    def _probe_if_awake(self) -> None:
        if self._is_probe_due and not self._asleep:
            self._is_probe_due = False
            probe_update(self._runtime, self._live, self._probe_unsupported_reason)

    def _probe_unsupported_reason(self) -> str | None:
        if cause := fit_unsupported_reason(self._worker):
            return cause
        runner, parallel = self._worker.model_runner, self._worker.vllm_config.parallel_config
        running = runner.req_states.num_reqs
        causes = {
            "data-parallel ranks need not be updated together": parallel.data_parallel_size > 1,
            "requests were in the pipeline": running and parallel.pipeline_parallel_size > 1,
            "every request slot was in use": running >= runner.max_num_reqs,
            "a step was in flight": runner.execute_model_state is not None,
        }
        return next((cause for cause, holds in causes.items() if holds), None)
