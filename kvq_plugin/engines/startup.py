"""What a worker does with its live model before it serves: a fit, a probe and a self-test."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kvq_plugin.engines.job import Job
from kvq_plugin.engines.live.ranks import gather
from kvq_plugin.engines.settings import is_probe_on, is_profile_auto, profile_path
from kvq_plugin.errors import InputError, about_file, one_line
from kvq_plugin.formats.cache_format import CacheFormat
from kvq_plugin.runtime.announcement import UNUSED_PROFILE
from kvq_plugin.runtime.obstacles import SCALES_ONLY, needs_profile
from kvq_plugin.runtime.worker import WorkerRuntime

if TYPE_CHECKING:
    from kvq_plugin.engines.live.model import LiveModel


def require_profile_for(format: CacheFormat) -> None:
    """The plan would refuse too, but only once the weights are loaded."""
    if format.needs_profile and not (profile_path() or is_profile_auto() or Job.from_environment()):
        raise InputError(needs_profile(format))


def cannot_fit_auto(cause: str) -> InputError:
    return InputError(
        f"KVQ_PROFILE=auto cannot fit inside this engine: {cause}; "
        "make a profile with `kvq calibrate`, and name that"
    )


def require_real_weights(*, has_dummy_weights: bool, has_quantized_cache: bool) -> None:
    """A fit to random weights would ruin the real ones that follow."""
    if has_dummy_weights and (job := Job.from_environment()):
        from kvq_plugin.engines.live.calibration import refuse

        refuse(job, "dummy weights cannot be fitted; leave out --load-format dummy")
    if has_dummy_weights and has_quantized_cache and is_profile_auto():
        raise InputError(
            "KVQ_PROFILE=auto cannot fit dummy weights. Run `kvq calibrate MODEL --recipe precise "
            "-o FILE` on the real ones, with `--cache kvq4` for that cache, and set "
            "KVQ_PROFILE=FILE; it is probed when the weights arrive"
        )


class Startup:
    """The imports wait until they are needed, because a start without a profile needs none."""

    def __init__(
        self,
        runtime: WorkerRuntime,
        *,
        has_quantized_cache: bool,
        has_dummy_weights: bool,
        fit_unsupported_reason: str | None,
    ) -> None:
        """`fit_unsupported_reason` says why the adapter cannot run this worker's model."""
        require_real_weights(
            has_dummy_weights=has_dummy_weights, has_quantized_cache=has_quantized_cache
        )
        self._runtime, self._job = runtime, Job.from_environment()
        self._fit_unsupported_reason = fit_unsupported_reason
        self._can_run = not fit_unsupported_reason and (
            has_quantized_cache or self._job is not None
        )
        self._is_auto = is_profile_auto() and has_quantized_cache
        self._may_probe = has_quantized_cache and is_probe_on() and not has_dummy_weights
        has_probe = (
            has_quantized_cache
            and is_probe_on()
            and bool(runtime.profile and runtime.profile.probe)
        )
        self.will_fit = self._is_auto or self._job is not None
        self.knows_model = self._can_run and (self.will_fit or has_probe)

        if is_profile_auto() and not has_quantized_cache:
            runtime.warn(UNUSED_PROFILE)
        if fit_unsupported_reason and self._job:
            from kvq_plugin.engines.live.calibration import refuse

            refuse(self._job, f"cannot fit inside this engine: {fit_unsupported_reason}")
        if fit_unsupported_reason and self._is_auto:
            raise cannot_fit_auto(fit_unsupported_reason)
        if has_probe and (cause := fit_unsupported_reason or has_dummy_weights):
            when = f": {cause}" if fit_unsupported_reason else " until real weights arrive"
            runtime.logger.info("kvq does not probe the model against the profile%s.", when)

    def run(
        self, world: Callable[[], Any], live: Callable[[], "LiveModel"], attach: Callable[[], None]
    ) -> None:
        """Calls `attach` once the profile is known. Every rank must come here."""
        runtime = self._runtime
        if self._can_run and self._ranks_agree(world()) and self.knows_model:
            self._attach_with_profile(live(), attach)
        else:
            attach()
        if self._can_run and any(gather(world(), bool(runtime.attention))):
            self._test_attention(live())
        elif runtime.attention:
            runtime.logger.info(
                "kvq cannot test its attention here: %s.", self._fit_unsupported_reason
            )

    def _attach_with_profile(self, model: "LiveModel", attach: Callable[[], None]) -> None:
        from kvq_plugin.engines.live import auto, calibration, probing

        runtime = self._runtime
        if self._job:
            calibration.carry_out(self._job, model)
        is_fresh = self._is_auto and auto.provide(runtime, model)
        attach()
        profile, info = runtime.profile, runtime.state.profile
        if not (self._may_probe and profile and profile.probe and info) or is_fresh:
            return
        try:
            finding = probing.probe(profile, model)
        except InputError:
            raise
        except Exception as error:  # A model can fail in any way.
            raise RuntimeError(
                f"kvq could not probe the model against the profile ({error}); "
                "KVQ_PROBE=0 skips that"
            ) from error
        if finding.reordered_layer is not None:
            raise InputError(
                f"KVQ_PROFILE: layer {finding.reordered_layer} has its keys' channels in another "
                "order than the profile was fitted for, so its shaping would add error; calibrate "
                f"this checkpoint with --engine, or use KVQ_PROFILE=auto; {SCALES_ONLY}"
            )
        if finding.harm:
            with about_file(Path(info.path)):
                raise InputError(finding.harm + ", after deleting this file" * self._is_auto)
        probing.record(finding, runtime)

    def _test_attention(self, model: "LiveModel") -> None:
        from kvq_plugin.engines.live import self_test

        runtime, start = self._runtime, time.monotonic()
        try:
            own = self_test.mismatch(model, runtime.attention)
        except Exception as error:  # An engine that has changed can fail in any way.
            runtime.logger.exception("kvq's self-test failed.")
            own = one_line(f"it raised {error!r}")
        if cause := next(filter(None, model.ranks.gather(own)), None):
            runtime.stop_attending(model.worker, f"kvq's attention failed its self-test: {cause}")
        else:
            line = "kvq's attention passed its self-test in %.1f s."
            runtime.logger.info(line, time.monotonic() - start)

    def _ranks_agree(self, world: Any) -> bool:
        """Ranks run the model together, so one that skipped it would leave the others waiting."""
        profile = self._runtime.state.profile
        plans = gather(world, (self.will_fit, self.knows_model, profile and profile.sha256))
        if len(set(plans)) > 1 and any(will_fit for will_fit, *_ in plans):
            raise InputError("only some workers are asked to fit; set KVQ_PROFILE on every node")
        return len(set(plans)) == 1
