"""Carries out the plan inside one engine worker, and reports on it."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from logging import Logger
from pathlib import Path
from typing import Any

import torch

from kvq_plugin.errors import InputError, about_file
from kvq_plugin.ops import kernels
from kvq_plugin.ops.cache.stats import WriteCounts
from kvq_plugin.profile.identity import ModelIdentity
from kvq_plugin.profile.load import load_profile
from kvq_plugin.profile.locate import locate
from kvq_plugin.profile.profile import DEFAULT_HEADROOM, LayerScales, Profile
from kvq_plugin.runtime.announcement import announce_kernels, warn, warn_while
from kvq_plugin.runtime.attention.crossover import Choice
from kvq_plugin.runtime.attention.memory import AttentionMemory
from kvq_plugin.runtime.clipping import ClippingWatch
from kvq_plugin.runtime.counters import Counters
from kvq_plugin.runtime.engine_layer import EngineLayer
from kvq_plugin.runtime.facts import LayerFacts, WorkerFacts
from kvq_plugin.runtime.obstacles import cannot_shape, to_drafting
from kvq_plugin.runtime.plan import (
    FITTED_FOR_KVQ,
    LayerPlan,
    Refusal,
    fallback_refusal,
    plan,
    plan_draft,
)
from kvq_plugin.runtime.profiles import describe
from kvq_plugin.runtime.sampler import LayerSampler, Sampler
from kvq_plugin.runtime.worker_report import LayerState, WorkerState
from kvq_plugin.shaping.latent import LatentShaping
from kvq_plugin.shaping.tables import ShapingTables
from kvq_plugin.shaping.transform import Shaping
from kvq_plugin.version import __version__

BYPASSED = "the model, its backend or a compiler pass writes the cache without calling kvq"
IN_MEMORY = Path("a profile in memory")


@dataclass
class _Served:
    layer: EngineLayer
    plan: LayerPlan
    state: LayerState
    scales: LayerScales | None = None  # those in force


class WorkerRuntime:
    def __init__(
        self,
        *,
        engine: str,
        engine_version: str,
        logger: Logger,
        model_name: str | None,
        model_config: Mapping[str, Any],
        profile_path: Path | None,
        model_revision: str | None = None,
    ) -> None:
        """Reads the profile at once, so that a bad one stops the engine before it loads weights."""
        model = ModelIdentity.from_config(model_config, model_name)
        self.model_config, self.logger = model_config, logger
        self.harm: str | None = None  # why the profile must not serve the present weights
        self.attention: AttentionMemory | None = None  # of the layers that use kvq's attention
        self.profile: Profile | None = None
        self._layers: list[_Served] = []
        self._has_run = False
        self._worker = WorkerFacts(config=model_config, max_model_len=0, has_quantized_cache=False)
        self._counters: list[Counters] = []
        self._sampler: Sampler | None = None
        self._clipping: ClippingWatch | None = None  # once graphs are captured
        self.state = WorkerState(
            engine=engine,
            versions={"kvq": __version__, engine: engine_version, "torch": torch.__version__},
            kernels="not in use",
            model=model,
            profile=None,
            workers=1,
            replica="",
            layers=[],
        )
        if profile_path:
            path = locate(profile_path, model_name, model_revision)
            self.use_profile(load_profile(path), path)

    def use_profile(self, profile: Profile, path: Path) -> None:
        """Before `attach`."""
        with about_file(path):
            profile.model.require_same_as(self.state.model)
        self.profile, self.state.profile = profile, describe(profile, path)

    @property
    def shaping_digest(self) -> str | None:
        """The profile's digest, if it shapes any layer of the model."""
        has_shaping = self.profile and self.profile.shaping
        return self.state.profile.sha256 if has_shaping and self.state.profile else None

    @property
    def uses_profile(self) -> bool:
        """In any rank's layers, since a pipeline stage may have none of its own."""
        return self.profile is not None and self._worker.has_quantized_cache

    @property
    def may_refit(self) -> bool:
        return self.uses_profile and self._worker.may_refit

    def attach(
        self,
        worker: WorkerFacts,
        layers: Sequence[EngineLayer],
        device: torch.device,
        *,
        workers: int,
        replica: str,
    ) -> None:
        """Call once the weights are loaded, and before any graph is captured."""
        plans = plan(worker, [layer.facts for layer in layers], self.profile)
        if isinstance(plans, Refusal):
            about = self.state.profile if plans.is_about_profile else None
            with about_file(Path(about.path)) if about else nullcontext():
                raise InputError(plans.cause)
        self.state.workers, self.state.replica = workers, replica
        self._worker = worker
        self._carry_out(plans, layers, device)
        if causes := [one.facts.fp8_reason for one in layers if one.facts.fp8_reason]:
            self.warn(f"{len(causes)} of {len(layers)} layers have FP8 instead: {causes[0]}.")
        if attended := [one for one in self._layers if not one.plan.attention_fallback_reason]:
            facts = [served.layer.facts for served in attended]
            self.attention = AttentionMemory(worker, facts, device, self._warn_of_fallback)
            for served in attended:
                hooks = served.layer.hooks
                attention = hooks.attention = self.attention.by_name[served.state.name]
                attention.stats, attention.tables = hooks.stats, hooks.tables
                attention.has_offset = hooks.has_offset
                attention.has_shaped_latent = hooks.latent is not None
                attention.has_feedback = hooks.tables.has_feedback() if hooks.tables else None
                served.layer.install()
        if sampled := self._sampled():
            self._sampler = Sampler(len(sampled), worker.sampling_percent, device)
            for position, served in enumerate(sampled):
                hooks = served.layer.hooks
                hooks.sampler = LayerSampler(
                    self._sampler, position, served.state.format, hooks.tables, hooks.latent
                )
                served.layer.install()

    def _warn_of_fallback(self, cause: str) -> None:
        self.warn(f"kvq leaves some steps to {self.state.engine}'s kernel: {cause}.")

    def choose_kernels(self, choice_of: Callable[[str], Choice]) -> None:
        """By each layer's name, before any graph is captured."""
        for served in self._layers:
            if attention := served.layer.hooks.attention:
                choice = choice_of(served.state.name)
                attention.joined_from = served.state.joined_from = choice.joined_from
                attention.long_prefix = long = choice.long_prefix
                served.state.prefill_joined_from = long.cached if long else None
                served.state.kernel_reason = choice.reason
        announce_kernels(self.state, self.logger)

    def stop_attending(self, worker: WorkerFacts, cause: str) -> None:
        """Leave every layer to the engine's kernel, or refuse where that is not allowed."""
        attended = [one for one in self._layers if not one.plan.attention_fallback_reason]
        for served in attended:
            if refusal := fallback_refusal(worker, served.layer.facts, cause):
                raise InputError(refusal)
        for served in attended:
            served.layer.hooks.attention = None
            served.layer.install()
            served.plan = replace(served.plan, attention_fallback_reason=cause)
            served.state.attention_fallback_reason = cause
            if served.plan.shaping and self.profile and self.profile.recipe.attention == "kvq":
                served.state.notes.append(FITTED_FOR_KVQ)
        self.attention = None
        self.warn(f"{self.state.engine}'s attention kernel is used, because {cause}.")

    def outgrown_layer(self, profile: Profile) -> str | None:
        """One whose fixed scales would clip what the profile was fitted to, unlike stock's."""
        for served, new in self._replanned(profile):
            if served.plan.has_fixed_scales and served.scales and new.scales:
                for (_, held), (_, wanted) in zip(
                    served.scales.items(), new.scales.items(), strict=False
                ):
                    if ((held < 1) & (wanted > held * DEFAULT_HEADROOM)).any():
                        return served.state.name
        return None

    @torch.inference_mode()
    def replace_profile(self, profile: Profile) -> None:
        """In place, so graphs stay valid. The cache must be empty, and the same layers shaped."""
        for served, new in self._replanned(profile):
            hooks = served.layer.hooks
            if hooks.latent and isinstance(new.shaping, LatentShaping):
                for name, table in vars(hooks.latent).items():
                    table.copy_(getattr(new.shaping, name))
            if hooks.tables and isinstance(new.shaping, Shaping):
                fresh = ShapingTables.of(new.shaping, hooks.tables.gain.device)
                for table, contents in zip(hooks.tables, fresh, strict=True):
                    table.copy_(contents)
                if hooks.attention and hooks.attention.has_feedback is not None:
                    hooks.attention.has_feedback.copy_(fresh.has_feedback())
            scales = served.plan.scales if served.plan.has_fixed_scales else new.scales
            served.plan = replace(served.plan, scales=scales)
            served.state.transforms = list(new.transforms)
            served.state.expected_error = new.expected_error
        self.profile, self.state.profile = profile, describe(profile, IN_MEMORY)
        self.adopt_scales()
        self._forget_errors()

    def _replanned(self, profile: Profile) -> list[tuple[_Served, LayerPlan]]:
        facts = [served.layer.facts for served in self._layers]
        plans = plan(replace(self._worker, may_refit=False), facts, profile)
        if isinstance(plans, Refusal):
            raise InputError(plans.cause)
        # A draft model's own cache keeps its own profile.
        followers = (
            one for one in self._layers if one.state.index is not None or one.state.shares_with
        )
        return [(served, plans[served.state.name]) for served in followers]

    def warn(self, warning: str) -> None:
        warn(self.state, self.logger, warning)

    def _sampled(self) -> list[_Served]:
        return [served for served in self._layers if served.plan.is_sampled]

    def attach_draft(
        self, draft: WorkerFacts, layers: Sequence[EngineLayer], device: torch.device, path: Path
    ) -> None:
        """After `attach`, for the layers of a draft model that has a profile of its own."""
        profile = load_profile(path := locate(path))
        with about_file(path):
            profile.model.require_same_as(ModelIdentity.from_config(draft.config, "the draft"))
            plans = plan_draft(draft, [layer.facts for layer in layers], profile)
            if isinstance(plans, Refusal):
                raise InputError(plans.cause)
        self.state.draft_profile = describe(profile, path)
        self._carry_out(plans, layers, device)

    def _carry_out(
        self, plans: Mapping[str, LayerPlan], layers: Sequence[EngineLayer], device: torch.device
    ) -> None:
        added = [_served(layer, plans[layer.facts.name]) for layer in layers]
        self._layers += added
        self.state.layers += [served.state for served in added]
        counted = [served for served in added if served.state.has_counters]
        self._counters.append(Counters([served.state.heads.count for served in counted], device))
        for served, stats in zip(counted, self._counters[-1].layers, strict=True):
            hooks = served.layer.hooks
            hooks.stats, hooks.warn = stats, self.warn
            # Only once, because captured graphs hold the tables' addresses.
            if isinstance(shaping := served.plan.shaping, LatentShaping):
                hooks.latent = shaping.to(device)
            elif shaping:
                hooks.tables = ShapingTables.of(shaping, device)
            hooks.has_offset = "offset" in served.plan.transforms
            served.layer.install()
        if counted:
            on_gpu = device.type == "cuda" and kernels.load() is None
            self.state.kernels = "CUDA" if on_gpu else "PyTorch reference"
        self._adopt_scales(added)

    def admit_draft(self, *, reads_served_cache: bool) -> None:
        """For a draft model that has a runner of its own."""
        is_scaled = any(served.plan.scales for served in self._layers)
        if cause := to_drafting(
            reads_served_cache=reads_served_cache, has_profile_scales=is_scaled
        ):
            raise InputError(cause)

    def adopt_scales(self) -> None:
        """After the engine has loaded weights: apply the profile, and note the scales in force."""
        self._adopt_scales(self._layers)

    def _adopt_scales(self, layers: Sequence[_Served]) -> None:
        for served in (one for one in layers if one.state.cache_format):
            planned, state = served.plan.scales, served.state
            if planned:
                served.layer.set_scales(planned)
            served.scales = served.layer.get_scales()
            state.record(served.scales)
            is_default = set(state.k_scale + state.v_scale) == {1.0}
            state.source = "profile" if planned else "default" if is_default else "checkpoint"

    def restore_scales(self) -> None:
        """After the engine has woken, which may have reset them."""
        for served in self._layers:
            if served.scales:
                served.layer.set_scales(served.scales)

    def discard_counts(self) -> None:
        for counters in self._counters:
            counters.reset()
        self._forget_errors()
        if self.attention:
            self.attention.reset_counts()

    def _forget_errors(self) -> None:
        self.watch_clipping()
        if self._sampler:
            self._sampler.reset()

    def start_counting(self) -> None:
        """After the engine's warm-up, which must count for nothing. It has run every layer."""
        self.discard_counts()
        self._has_run = True

    def require_shaping_in_force(self) -> None:
        """After a warm-up that has run every layer. It need not reach a draft model."""
        for served in (one for one in self._layers if one.state.index is not None):
            hooks = served.layer.hooks
            if served.plan.shaping and not (hooks.was_shaped or hooks.has_attended):
                raise cannot_shape(served.state.name, BYPASSED)

    def watch_clipping(self) -> None:
        """From now on: after start-up, and after each change of weights."""
        self._clipping = ClippingWatch(self._counts)
        self._warn_of_clipping()

    def before_step(self) -> None:
        if self._clipping and self._clipping.is_due():
            self._warn_of_clipping()

    def _warn_of_clipping(self) -> None:
        if self._clipping:
            warn_while(self.state, self.logger, "clipping", self._clipping.warning())

    def _counts(self) -> dict[str, tuple[LayerFacts, WriteCounts]]:
        counted = (one.layer.facts for one in self._layers if one.state.has_counters)
        counts = (one for counters in self._counters for one in counters.counts())
        return {facts.name: (facts, one) for facts, one in zip(counted, counts, strict=True)}

    def report(self) -> tuple[str, bytes]:
        """The state as JSON, and the raw counters. This runs between steps, so it does little."""
        for served in self._layers:
            hooks = served.layer.hooks
            # Warm-up need not reach a draft model.
            if self._has_run and not served.plan.left_to_engine and served.state.index is not None:
                served.state.reason = None if hooks.was_written or hooks.has_attended else BYPASSED
            if attention := hooks.attention:
                served.state.attention_fallback_reason = (
                    None if attention.has_attended else attention.fallback_reason
                )
        self._warn_of_clipping()
        if self._sampler:
            for served, error in zip(self._sampled(), self._sampler.errors(), strict=True):
                served.state.sampled_error = error
        self.state.recent_window = self.attention.state() if self.attention else None
        return self.state.model_dump_json(), b"".join(one.to_bytes() for one in self._counters)


def _served(layer: EngineLayer, plan: LayerPlan) -> _Served:
    facts = layer.facts
    state = LayerState(
        name=facts.name,
        index=facts.index,
        backend=facts.backend.name,
        heads=facts.heads,
        reason=plan.left_to_engine,
        attention_fallback_reason=plan.attention_fallback_reason,
        has_counters=plan.left_to_engine is None or plan.shaping is not None,
        shares_with=facts.shares_with,
        cache_format=facts.format.name if facts.format else None,
        transforms=list(plan.transforms),
        notes=list(plan.notes),
        expected_error=plan.expected_error,
    )
    return _Served(layer, plan, state)
