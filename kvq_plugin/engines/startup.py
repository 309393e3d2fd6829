"""What a worker does with its live model before it serves: a fit, a probe and a self-test."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kvq_plugin.engines.job import Job
from kvq_plugin.engines.live.ranks import gather
from kvq_plugin.engines.refit import Refitter
from kvq_plugin.engines.settings import (
    PEERS_VARIABLE,
    fits_own_profile,
    is_probe_on,
    is_profile_auto,
    is_profile_default,
    peers_profile,
    profile_path,
)
from kvq_plugin.errors import InputError, about_file, one_line
from kvq_plugin.formats.cache_format import CacheFormat
from kvq_plugin.runtime.announcement import UNUSED_PROFILE, fits_nothing
from kvq_plugin.runtime.attention.crossover import Choice
from kvq_plugin.runtime.obstacles import SCALES_ONLY, needs_profile
from kvq_plugin.runtime.worker import WorkerRuntime

if TYPE_CHECKING:
    from kvq_plugin.engines.live.model import LiveModel

LORA = "a LoRA adapter can change Q and K, and a fit sees only the base model"


def require_profile_for(format: CacheFormat) -> None:
    """The plan would refuse too, but only once the weights are loaded."""
    if format.needs_profile and not (
        profile_path() or fits_own_profile() or Job.from_environment()
    ):
        raise InputError(needs_profile(format))


def require_real_weights(*, has_dummy_weights: bool) -> None:
    if has_dummy_weights and (job := Job.from_environment()):
        from kvq_plugin.engines.live.calibration import refuse

        refuse(job, "dummy weights cannot be fitted; leave out --load-format dummy")


@dataclass(frozen=True, kw_only=True)
class StartFacts:
    """What decides whether a worker fits a profile, before it has looked at its layers."""

    has_quantized_cache: bool
    needs_profile: bool  # Its format does.
    has_dummy_weights: bool
    has_peers: bool
    fit_unsupported_reason: str | None  # why the adapter cannot run this worker's model
    refit_unsupported_reason: str | None  # why it cannot do so once it serves
    default_unsupported_reason: str | None  # why a profile is unsafe unless it is asked for


def no_fit_reason(facts: StartFacts) -> str | None:
    """Why a worker that would fit its own profile does not. Raises where it must have one."""
    is_strict = is_profile_auto() or facts.needs_profile
    cause = facts.fit_unsupported_reason
    if facts.has_dummy_weights:
        peers = "the peers could not follow a refit" if facts.has_peers else None
        if later := facts.refit_unsupported_reason or peers:
            cause = cause or f"dummy weights cannot be fitted, and {later}"
    if is_strict and cause:
        raise InputError(
            f"KVQ_PROFILE=auto cannot fit inside this engine: {cause}; "
            "make a profile with `kvq calibrate`, and name that"
        )
    if is_strict:
        return None
    if facts.has_peers and not peers_profile():
        return f"cached bytes leave this engine, and {PEERS_VARIABLE} is not set"
    return cause or facts.default_unsupported_reason


class Startup:
    """The imports wait until they are needed, because a start without a profile needs none."""

    def __init__(self, runtime: WorkerRuntime, facts: StartFacts) -> None:
        require_real_weights(has_dummy_weights=facts.has_dummy_weights)
        self._runtime, self._facts, self._job = runtime, facts, Job.from_environment()
        is_quantized, unsupported = facts.has_quantized_cache, facts.fit_unsupported_reason
        if unsupported and self._job:
            from kvq_plugin.engines.live.calibration import refuse

            refuse(self._job, f"cannot fit inside this engine: {unsupported}")
        if is_profile_auto() and not is_quantized:
            runtime.warn(UNUSED_PROFILE)
        self.fits_own = fits_own_profile() and is_quantized and not self._job
        if self.fits_own and (cause := no_fit_reason(facts)):
            runtime.warn(fits_nothing(cause))
            self.fits_own = False

        has_probe = (
            is_quantized and is_probe_on() and bool(runtime.profile and runtime.profile.probe)
        )
        self._can_run = not unsupported and (is_quantized or self._job is not None)
        self.will_fit = self.fits_own or self._job is not None
        self.knows_model = self._can_run and (self.will_fit or has_probe)
        if has_probe and (unsupported or facts.has_dummy_weights):
            when = f": {unsupported}" if unsupported else " until real weights arrive"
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
            cause = f"kvq cannot test its attention here: {self._facts.fit_unsupported_reason}"
            runtime.choose_kernels(lambda _: Choice(None, cause))

    def _attach_with_profile(self, model: "LiveModel", attach: Callable[[], None]) -> None:
        from kvq_plugin.engines.live import auto, calibration, probing

        runtime = self._runtime
        if self._job:
            calibration.carry_out(self._job, model)
        has_dummy_weights, is_unprobed = self._facts.has_dummy_weights, True
        if self.fits_own:
            is_unprobed = auto.provide(runtime, model, has_dummy_weights=has_dummy_weights)
        attach()
        profile, info = runtime.profile, runtime.state.profile
        if (
            not (is_unprobed and is_probe_on() and profile and profile.probe and info)
            or has_dummy_weights
        ):
            return
        if is_profile_default() and runtime.may_refit:
            Refitter(runtime, lambda: model).refit()  # It keeps a profile that suits.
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
                raise InputError(finding.harm + ", after deleting this file" * self.fits_own)
        probing.record(finding, runtime)

    def _test_attention(self, model: "LiveModel") -> None:
        from kvq_plugin.engines.live import self_test

        runtime, start = self._runtime, time.monotonic()
        try:
            own = self_test.run(model, runtime.attention)
        except Exception as error:  # An engine that has changed can fail in any way.
            runtime.logger.exception("kvq's self-test failed.")
            own = self_test.Result(one_line(f"it raised {error!r}"))
        if cause := next(filter(None, model.ranks.gather(own.fault)), None):
            runtime.stop_attending(model.worker, f"kvq's attention failed its self-test: {cause}")
            return
        runtime.logger.info(
            "kvq's attention passed its self-test in %.1f s.", time.monotonic() - start
        )
        failure = f"the engine's kernel failed the self-test: {own.joined_fault}"
        if own.joined_fault:
            runtime.warn(f"kvq's kernel alone reads the cache, because {failure}.")
        runtime.choose_kernels(lambda name: own.choices.get(name, Choice(None, failure)))

    def _ranks_agree(self, world: Any) -> bool:
        """Ranks run the model together, so one that skipped it would leave the others waiting."""
        profile = self._runtime.state.profile
        is_optional = is_profile_default() and not (self._facts.needs_profile or self._job)
        plans = gather(world, (self.will_fit, self.knows_model, profile and profile.sha256))
        if len(set(plans)) > 1:
            if any(gather(world, self.will_fit and not is_optional)):
                raise InputError(
                    "only some workers are asked to fit; set KVQ_PROFILE on every node"
                )
            if self.will_fit:
                self._runtime.warn(fits_nothing("KVQ_PROFILE differs between the workers"))
        return len(set(plans)) == 1
