"""The state of a whole deployment at one moment: what the endpoint serves."""

import math
from statistics import fmean
from typing import Literal, cast

from pydantic import BaseModel, Field, computed_field

from kvq_plugin.formats.registry import ADDED
from kvq_plugin.profile.identity import ModelIdentity
from kvq_plugin.runtime.worker_report import ProfileInfo, ScaleSource, WindowState

Mode = Literal["inactive", "write", "attention", "kvq4"]


class LiveError(BaseModel):
    """Root mean squares over recent samples. The expected ones are the profile's."""

    samples: int
    key: float | None = Field(description="What rounding K does to the logits, in nats.")
    value: float | None = Field(description="What rounding V does to the output, relative to it.")
    expected_key: float | None
    expected_value: float | None
    drift: float | None = Field(description="The larger of the two, over what was expected.")


class LayerStatus(BaseModel):
    name: str
    index: int | None = Field(description="Null for a draft model's layer.")
    backend: str | None
    cache_format: str | None = Field(
        default=None, description="An FP8 dtype, or kvq4. Null for any other cache."
    )
    written_by_kvq: bool
    reason: str | None = Field(description="Why kvq does not write this layer.")
    attended_by_kvq: bool = False
    attention_reason: str | None = Field(
        default=None, description="Why this layer keeps the engine's attention kernel."
    )
    joined_from: int | None = Field(
        default=None,
        description="From this many decoded requests on, the engine's kernel reads the tokens "
        "before the recent window. Null where kvq's kernel always reads them.",
    )
    kernel_reason: str | None = Field(default=None, description="Why start-up chose that.")
    prefill_joined_from: int | None = Field(
        default=None,
        description="From this many cached tokens on, prefill leaves most of them to the engine's "
        "FP8 kernel. Null where it dequantises them all.",
    )
    steps: list[str] = Field(description="How Q and K are shaped before they are rounded.")
    notes: list[str]
    live_error: LiveError | None = Field(default=None, description="Null unless it is sampled.")


class Status(BaseModel):
    engine: str | None = Field(description="Null when a profile is served without an engine.")
    versions: dict[str, str]
    kernels: str
    model: ModelIdentity
    profile: ProfileInfo | None
    draft_profile: ProfileInfo | None = None
    probe_distance: float | None = Field(
        default=None,
        description="How far the model's keys and values were from the profile's, at start-up or "
        "after the last weight update. Null if these weights were not probed.",
    )
    refits: int = Field(default=0, description="How often new weights have had a new profile.")
    refit_waiting: bool = Field(
        default=False, description="Whether a refit waits for the cache to be empty."
    )
    workers: int
    recent_window: WindowState | None = Field(
        default=None, description="Null unless kvq's attention is used."
    )
    warnings: list[str]
    layers: list[LayerStatus]

    @computed_field(description="The most that kvq does in any layer.")  # type: ignore[prop-decorator]
    @property
    def mode(self) -> Mode:
        if any(layer.attended_by_kvq for layer in self.layers):
            added = (layer.cache_format for layer in self.layers if layer.cache_format in ADDED)
            return cast(Mode, next(added, "attention"))
        is_active = any(layer.written_by_kvq or layer.steps for layer in self.layers)
        return "write" if is_active and self.engine else "inactive"

    @computed_field(description="The root mean square of the layers' drifts.")  # type: ignore[prop-decorator]
    @property
    def error_drift(self) -> float | None:
        drifts = (layer.live_error.drift for layer in self.layers if layer.live_error)
        squares = [drift**2 for drift in drifts if drift is not None]
        return round(math.sqrt(fmean(squares)), 2) if squares else None


class Head(BaseModel):
    """The live fields are null where kvq does not write the layer."""

    head: int
    scale: float
    amax: float | None = Field(description="The largest finite magnitude since start-up.")
    headroom: float | None = Field(description="The scale's range over amax. Below 1, it clips.")
    clipped: int | None
    non_finite: int | None


class LayerScalesReport(BaseModel):
    name: str
    index: int | None
    fp8_dtype: str = Field(description="Whose range the scales map to. kvq4 has E4M3's.")
    source: ScaleSource
    shares_with: str | None = Field(description="The layer whose cache this one reads.")
    tokens: int | None
    out_of_range: int | None = Field(description="Tokens dropped for a slot outside the cache.")
    q_scale: float | None
    q_clipped: int | None = Field(
        default=None, description="Values of shaped Q beyond FP8's range. Null if Q is not shaped."
    )
    k: list[Head]
    v: list[Head]


class Scales(BaseModel):
    layers: list[LayerScalesReport]


class Snapshot(BaseModel):
    status: Status
    scales: Scales
