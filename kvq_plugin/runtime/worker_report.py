"""What one worker tells the server about its layers. It is never stored, so it has no version."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, computed_field

from kvq_plugin.formats.cache_format import CacheFormat
from kvq_plugin.formats.registry import BY_NAME
from kvq_plugin.profile.identity import ModelIdentity
from kvq_plugin.profile.profile import LayerScales, Recipe
from kvq_plugin.runtime.sharding import HeadShard
from kvq_plugin.shaping.cache_error import CacheError

ScaleSource = Literal["profile", "checkpoint", "default"]


class ProfileInfo(BaseModel):
    path: str
    sha256: str = Field(description="Of the numbers, so the same in every format that holds them.")
    file_sha256: str | None = Field(default=None, description="Of the file. Null for a folder.")
    recipe: Recipe
    model: ModelIdentity


class SampledError(BaseModel):
    samples: int
    squares: tuple[float, float] | None  # of a CacheError; None before the first sample


class LayerState(BaseModel):
    """A layer with a cache format has scales. One that kvq writes has counters as well."""

    model_config = ConfigDict(ser_json_inf_nan="constants")

    name: str
    index: int | None  # None in a draft model
    backend: str | None
    heads: HeadShard
    reason: str | None  # why kvq does not write it
    attention_fallback_reason: str | None = None  # why it keeps the engine's kernel
    joined_from: int | None = None
    prefill_joined_from: int | None = None
    kernel_reason: str | None = None
    has_counters: bool = False
    shares_with: str | None = None
    cache_format: str | None = None  # its name
    source: ScaleSource = "default"
    k_scale: list[float] = []
    v_scale: list[float] = []
    q_scale: float | None = None
    transforms: list[str] = []  # of its shaping
    notes: list[str] = []
    sampled_error: SampledError | None = None
    expected_error: CacheError | None = None

    @property
    def format(self) -> CacheFormat:
        """Of a layer that has one."""
        return BY_NAME[self.cache_format or ""]

    def record(self, scales: LayerScales) -> None:
        self.k_scale, self.v_scale = scales.k_scale.tolist(), scales.v_scale.tolist()
        self.q_scale = None if scales.q_scale is None else float(scales.q_scale.max())


class WindowState(BaseModel):
    tokens: int = Field(description="How many of a request's last tokens a window holds.")
    bits: int = Field(default=16, description="Of each value in it: 16 beside FP8, 8 beside kvq4.")
    requests: int = Field(description="How many requests can have a window at once, on a worker.")
    bytes: int = Field(description="On a worker.")
    request_steps: int = Field(description="Each step counts once for each of its requests.")
    steps_with_window: int

    @computed_field(description="Of the request steps so far. Null before the first.")  # type: ignore[prop-decorator]
    @property
    def share(self) -> float | None:
        return self.steps_with_window / self.request_steps if self.request_steps else None


class WorkerState(BaseModel):
    engine: str | None
    versions: dict[str, str]
    kernels: str
    model: ModelIdentity
    profile: ProfileInfo | None
    draft_profile: ProfileInfo | None = None
    probe_distance: float | None = None
    refits: int = 0
    refit_waiting: bool = False
    workers: int  # in the whole deployment
    replica: str  # workers of one replica see the same tokens
    layers: list[LayerState]
    recent_window: WindowState | None = None  # None unless kvq's attention is used
    warnings: list[str] = []
    conditions: dict[str, str] = {}  # warnings that can end, by their subject
