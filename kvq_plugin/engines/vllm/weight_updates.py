"""Keeps a vLLM worker's scales and profile right through weight updates and sleep."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from vllm.v1.core.sched.output import SchedulerOutput

from kvq_plugin.engines.refit import Need, Refitter
from kvq_plugin.engines.vllm import NEED_METHOD, PROBE_METHOD, REFIT_METHOD
from kvq_plugin.engines.vllm.patches import after
from kvq_plugin.engines.vllm.survey import refit_unsupported_reason
from kvq_plugin.engines.weight_updates import probe_update
from kvq_plugin.runtime.worker import WorkerRuntime

_WEIGHTS, _CACHE = "weights", "kv_cache"
_SAMPLED_WEIGHTS = 256  # of each parameter, about


class WeightUpdates:
    def __init__(self, worker: Any, runtime: WorkerRuntime, live: Callable[[], Any]) -> None:
        self._worker, self._runtime, self._live = worker, runtime, live
        self._refitter = Refitter(
            runtime, live, refit_unsupported_reason(worker), self._busy_reason
        )
        self._asleep: set[str] = set()
        self._is_probe_due = False
        self._probed_weights: int | None = None
        after(worker, "worker.reload_weights", self._updated)
        after(worker, "worker.finish_weight_update", self._updated)
        after(worker, "worker.sleep", lambda *_, **__: self._asleep.update((_WEIGHTS, _CACHE)))
        after(worker, "worker.discard", lambda tags, *_, **__: self._asleep.update(tags))
        after(worker, "worker.wake_up", self._woke)
        vars(worker).update(
            {NEED_METHOD: self._need, PROBE_METHOD: self._probe, REFIT_METHOD: self._refit}
        )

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
        if not self._is_probe_due or self._asleep:
            return
        self._is_probe_due = False
        if self._runtime.may_refit:
            self._probe()
        else:
            unsupported = refit_unsupported_reason(self._worker)
            probe_update(self._runtime, self._live, lambda: unsupported or self._busy_reason())

    def _need(self) -> tuple[bool, int] | None:
        """Whether a probe is due, and what the last one found. None while the model cannot run."""
        if not self._runtime.may_refit:
            return False, Need.NONE.value
        if self._asleep or (weights := self._sample_weights()) is None:
            return None
        # A busy engine may have kept the last probe from running.
        is_unsure = self._refitter.need is Need.NOW and not self._runtime.harm
        return weights != self._probed_weights or is_unsure, self._refitter.need.value

    def _probe(self) -> int:
        self._runtime.adopt_scales()
        self.note_weights()
        self._refitter.probe()
        return self._refitter.need.value

    def _refit(self) -> None:
        # The scheduler runs no request, but tells the runner so only with its next step.
        runner, step = self._worker.model_runner, SchedulerOutput.make_empty()
        step.preempted_req_ids = set(runner.req_states.req_id_to_index)
        with torch.inference_mode():
            runner.finish_requests(step)
        self._refitter.refit()

    def note_weights(self) -> None:
        if self._runtime.may_refit:
            self._probed_weights = self._sample_weights()

    def _sample_weights(self) -> int | None:
        """Shows an update that was written straight into the model. vLLM itself moves experts."""
        named = self._worker.get_model().named_parameters()
        weights = [one.data for name, one in named if "expert" not in name and one.numel()]
        if any(one.is_meta for one in weights):
            return None
        return hash(tuple(map(_sample_of, weights)))

    def _busy_reason(self) -> str | None:
        runner, parallel = self._worker.model_runner, self._worker.vllm_config.parallel_config
        running = runner.req_states.num_reqs
        causes = {
            "requests were in the pipeline": running and parallel.pipeline_parallel_size > 1,
            "every request slot was in use": running >= runner.max_num_reqs,
            "a step was in flight": runner.execute_model_state is not None,
        }
        return next((cause for cause, holds in causes.items() if holds), None)


def _sample_of(weight: Tensor) -> bytes:
    """An even grid, since one parameter may hold Q's, K's and V's."""
    per_dim = _SAMPLED_WEIGHTS ** (1 / max(weight.dim(), 1))
    grid = weight[tuple(slice(None, None, math.ceil(size / per_dim)) for size in weight.shape)]
    return (
        grid.new_empty(grid.shape).copy_(grid).flatten().view(torch.uint8).cpu().numpy().tobytes()
    )
