"""What a worker does with its live model before it serves: a job, `auto`, or a probe."""

from collections.abc import Callable
from logging import Logger
from typing import TYPE_CHECKING, Any

from kvq_plugin.engines.job import Job
from kvq_plugin.engines.live.ranks import gather
from kvq_plugin.engines.settings import is_probe_on, is_profile_auto, profile_path
from kvq_plugin.errors import InputError
from kvq_plugin.runtime.announcement import UNUSED_PROFILE, warn
from kvq_plugin.runtime.obstacles import KVQ4_NEEDS_A_PROFILE
from kvq_plugin.runtime.worker import WorkerRuntime

if TYPE_CHECKING:
    from kvq_plugin.engines.live.model import LiveModel


def require_profile_for_kvq4() -> None:
    """The plan would refuse too, but only once the weights are loaded."""
    if not (profile_path() or is_profile_auto() or Job.from_environment()):
        raise InputError(KVQ4_NEEDS_A_PROFILE)


def cannot_fit_auto(cause: str) -> InputError:
    return InputError(
        f"KVQ_PROFILE=auto cannot fit inside this engine: {cause}; "
        "make a profile with `kvq calibrate`, and name that"
    )


class Startup:
    """The imports wait until they are needed, because a start without a profile needs none."""

    def __init__(
        self, runtime: WorkerRuntime, logger: Logger, *, has_fp8: bool, unrun_because: str | None
    ) -> None:
        """`unrun_because` says why the adapter cannot run this worker's model."""
        self._runtime, self._logger, self._job = runtime, logger, Job.from_environment()
        self._can_run = not unrun_because and (has_fp8 or self._job is not None)
        self._is_auto = is_profile_auto() and has_fp8
        has_probe = has_fp8 and is_probe_on() and bool(runtime.profile and runtime.profile.probe)
        self.will_fit = self._is_auto or self._job is not None
        self.knows_model = self._can_run and (self.will_fit or has_probe)

        if is_profile_auto() and not has_fp8:
            warn(runtime.state, logger, UNUSED_PROFILE)
        if unrun_because and self._job:
            from kvq_plugin.engines.live.calibration import refuse

            refuse(self._job, f"cannot fit inside this engine: {unrun_because}")
        if unrun_because and self._is_auto:
            raise cannot_fit_auto(unrun_because)
        if unrun_because and has_probe:
            logger.info("kvq does not probe the model against the profile: %s.", unrun_because)

    def run(
        self, world: Callable[[], Any], live: Callable[[], "LiveModel"], attach: Callable[[], None]
    ) -> None:
        """Calls `attach` once the profile is known. Every rank must come here."""
        if not (self._can_run and self._ranks_agree(world()) and self.knows_model):
            attach()
            return
        from kvq_plugin.engines.live import auto, calibration, probing

        model = live()
        if self._job:
            calibration.carry_out(self._job, model)
        if self._is_auto:
            auto.provide(self._runtime, model, self._logger)
        attach()
        profile = self._runtime.profile
        if profile and profile.probe and not self._is_auto:
            probing.check(profile, model, self._runtime.state, self._logger)

    def _ranks_agree(self, world: Any) -> bool:
        """Ranks run the model together, so one that skipped it would leave the others waiting."""
        profile = self._runtime.state.profile
        plans = gather(world, (self.will_fit, self.knows_model, profile and profile.sha256))
        if len(set(plans)) > 1 and any(will_fit for will_fit, *_ in plans):
            raise InputError("only some workers are asked to fit; set KVQ_PROFILE on every node")
        return len(set(plans)) == 1
