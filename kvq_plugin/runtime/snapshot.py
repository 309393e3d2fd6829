"""The state of a whole deployment at one moment: what the endpoint serves."""

from pydantic import BaseModel, Field

from kvq_plugin.profile.identity import ModelIdentity
from kvq_plugin.runtime.worker_report import ProfileInfo, ScaleSource, WindowState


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
        default=None, description="Why kvq does not attend in this layer."
    )
    steps: list[str] = Field(description="How Q and K are shaped before they are rounded.")
    notes: list[str]


class Status(BaseModel):
    engine: str | None = Field(description="Null when a profile is served without an engine.")
    versions: dict[str, str]
    kernels: str
    model: ModelIdentity
    profile: ProfileInfo | None
    draft_profile: ProfileInfo | None = None
    probe_distance: float | None = Field(
        default=None,
        description="How far the model's keys and values were from the profile's at start-up. "
        "Null if it was not probed.",
    )
    workers: int
    recent_window: WindowState | None = Field(default=None, description="Null unless kvq attends.")
    warnings: list[str]
    layers: list[LayerStatus]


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
