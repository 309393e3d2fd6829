"""What `kvq check` finds. Its JSON is this."""

from pydantic import BaseModel


class LayerOutcome(BaseModel):
    """The fields mean what they do in the status."""

    index: int | None
    backend: str
    cache_format: str | None
    written_by_kvq: bool
    reason: str | None
    attended_by_kvq: bool
    attention_reason: str | None
    has_profile_scales: bool
    is_shaped: bool
    notes: list[str]


class Capacity(BaseModel):
    tokens: int
    is_estimate: bool  # an upper bound, because no flag fixes the cache's size
    bytes_per_token: int  # on one GPU
    requests_with_window: int = 0


class Outcome(BaseModel):
    format_version: int = 1
    engine: str
    cache: str | None = None
    max_model_len: int | None = None
    refusal: str | None = None
    cannot_tell: str | None = None
    layers: list[LayerOutcome] = []
    capacity: Capacity | None = None
    warnings: list[str] = []
    unread_flags: list[str] = []
