"""kvq's state inside one engine worker. An adapter supplies the layers and moves the scales."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from kvq_plugin.errors import InputError, about_file
from kvq_plugin.ops import kernels
from kvq_plugin.ops.shaping_tables import ShapingTables
from kvq_plugin.profile.identity import ModelIdentity
from kvq_plugin.profile.load import load_profile
from kvq_plugin.profile.profile import LayerScales
from kvq_plugin.runtime.counters import Counters
from kvq_plugin.runtime.engine_layer import EngineLayer
from kvq_plugin.runtime.profiles import describe
from kvq_plugin.runtime.shaping_plan import ShapingPlan, cannot_shape, plan_shaping
from kvq_plugin.runtime.sharding import collapse_notes, scales_for_rank
from kvq_plugin.runtime.worker_report import WorkerState
from kvq_plugin.version import __version__

BYPASSED = "the model, its backend or a compiler pass writes the cache without calling kvq"


class WorkerRuntime:
    def __init__(
        self,
        *,
        engine: str,
        engine_version: str,
        model_name: str | None,
        model_config: Mapping[str, Any],
        profile_path: Path | None,
    ) -> None:
        """Reads the profile at once, so that a bad one stops the engine before it loads weights."""
        model = ModelIdentity.from_config(model_config, model_name)
        self._model_config = model_config
        self._path = profile_path
        self._profile = load_profile(profile_path) if profile_path else None
        if self._profile and profile_path:
            with about_file(profile_path):
                self._profile.model.require_same_as(model)
        self._layers: list[EngineLayer] = []
        self._written: list[EngineLayer] = []
        self._has_run = False
        self._scales: dict[str, LayerScales] = {}
        self._counters = Counters([], torch.device("cpu"))
        self.state = WorkerState(
            engine=engine,
            versions={"kvq": __version__, engine: engine_version, "torch": torch.__version__},
            kernels="not in use",
            model=model,
            profile=describe(self._profile, profile_path)
            if self._profile and profile_path
            else None,
            workers=1,
            replica="",
            layers=[],
        )

    @property
    def shaping_digest(self) -> str | None:
        """The profile's digest, if it shapes any layer of the model."""
        has_shaping = self._profile and self._profile.shaping
        return self.state.profile.sha256 if has_shaping and self.state.profile else None

    def attach(
        self,
        layers: Sequence[EngineLayer],
        device: torch.device,
        *,
        workers: int,
        replica: str,
        max_model_len: int,
        has_fp8: bool,
        stage: Collection[int] | None,
    ) -> None:
        """Call once the weights are loaded, and before any graph is captured.

        `stage` is the model's layers whose FP8 caches this worker holds, or None for all of them.
        """
        self._layers = list(layers)
        self.state.layers = [layer.state for layer in layers]
        self.state.workers, self.state.replica = workers, replica
        if has_fp8:
            self._require_profile_taken(stage)
        planned = self._plan_shaping(max_model_len)
        self._written = [layer for layer in layers if layer.state.reason is None]
        counted = [one for one in layers if one in self._written or one.state.name in planned]
        self._counters = Counters([layer.state.heads.count for layer in counted], device)
        for layer, stats in zip(counted, self._counters.layers, strict=True):
            layer.state.has_counters = True
            layer.count_into(stats)
            # Only once, because captured graphs hold the tables' addresses.
            if plan := planned.get(layer.state.name):
                layer.state.steps = plan.steps
                layer.state.notes += [plan.note] if plan.note else []
                layer.shape_with(ShapingTables.of(plan.shaping, device))
        if counted:
            on_gpu = device.type == "cuda" and kernels.load() is None
            self.state.kernels = "CUDA" if on_gpu else "PyTorch reference"
        self.adopt_scales()

    def adopt_scales(self) -> None:
        """After the engine has loaded weights: apply the profile, and note the scales in force."""
        layers = {layer.state.name: layer for layer in self._layers if layer.state.fp8_dtype}
        planned = {name: self._plan(layer, layers) for name, layer in layers.items()}
        for name, layer in layers.items():
            if scales := planned[name]:
                layer.set_scales(scales)
            self._note_scales(layer, from_profile=scales is not None)

    def restore_scales(self) -> None:
        """After the engine has woken, which may have reset them."""
        for layer in self._layers:
            if scales := self._scales.get(layer.state.name):
                layer.set_scales(scales)

    def discard_counts(self) -> None:
        self._counters.reset()

    def start_counting(self) -> None:
        """After the engine's warm-up, which must count for nothing. It has run every layer."""
        self.discard_counts()
        self._has_run = True

    def require_shaping_in_force(self) -> None:
        """After a warm-up that has run every layer."""
        for layer in self._layers:
            if layer.state.steps and not layer.was_shaped():
                raise cannot_shape(layer.state.name, BYPASSED)

    def report(self) -> tuple[str, bytes]:
        """The state as JSON, and the raw counters. This runs between steps, so it does little."""
        for layer in self._written:
            # Warm-up need not reach a draft model.
            if self._has_run and layer.state.index is not None:
                layer.state.reason = None if layer.was_written() else BYPASSED
        return self.state.model_dump_json(), self._counters.to_bytes()

    def _require_profile_taken(self, stage: Collection[int] | None) -> None:
        if self._profile is None or self._path is None:
            return
        is_expected = stage is None or any(index in stage for index in self._profile.layers)
        if is_expected and not any(
            layer.fp8_dtype and layer.index is not None for layer in self.state.layers
        ):
            with about_file(self._path):
                raise InputError(
                    "no layer takes this profile, since kvq finds no attention layer with a plain "
                    "FP8 cache in the model; use --kv-cache-dtype fp8_e4m3, or unset KVQ_PROFILE"
                )

    def _plan_shaping(self, max_model_len: int) -> dict[str, ShapingPlan]:
        if self._profile is None or self._path is None:
            return {}
        with about_file(self._path):
            planned = plan_shaping(self._profile, self._layers, self.state.model.model_type)
            if planned:
                self._profile.require_fit_for(self._model_config, max_model_len)
        return planned

    def _plan(self, layer: EngineLayer, layers: dict[str, EngineLayer]) -> LayerScales | None:
        # A cache has its writer's K and V scales, in a form that all of its readers can use.
        writer = layers.get(layer.state.shares_with or "", layer)
        if self._profile is None or self._path is None or writer.state.index is None:
            return None
        users = [
            one
            for one in layers.values()
            if writer.state.name in (one.state.name, one.state.shares_with)
        ]
        per_head = all(user.reads_per_head for user in users)
        with about_file(self._path):
            if layer.refusal:
                raise InputError(f"cannot be used for {layer.state.name}: {layer.refusal}")
            stored = self._profile.layer(writer.state.index, writer.state.heads.total)
        own = None if layer.state.index is None else self._profile.layers.get(layer.state.index)
        wanted = LayerScales(stored.k_scale, stored.v_scale, own.q_scale if own else None)
        if layer.state.steps:
            wanted = self._profile.scales_in_force(writer.state.index)
        notes = collapse_notes(wanted, layer.state.backend or "", per_head=per_head)
        layer.state.notes = list(dict.fromkeys(layer.state.notes + notes))
        dtype = getattr(torch, layer.state.fp8_dtype or "")
        return scales_for_rank(wanted, layer.state.heads, per_head=per_head, dtype=dtype)

    def _note_scales(self, layer: EngineLayer, *, from_profile: bool) -> None:
        state = layer.state
        scales = self._scales[state.name] = layer.get_scales()
        state.record(scales)
        is_default = set(state.k_scale + state.v_scale) == {1.0}
        state.source = "profile" if from_profile else "default" if is_default else "checkpoint"
