"""What `kvq verify` finds, as its JSON has it."""

from pydantic import BaseModel

UNQUANTISED, FP8 = "unquantised", "fp8"


class Recall(BaseModel):
    """On the digits of codes that were listed earlier."""

    tokens: int  # in the whole text
    codes: int  # that were asked for
    kl: dict[str, float]
    correct: dict[str, float]  # the share of digits that were the top token; also for "unquantised"
    recalled: dict[str, float]  # the share of codes whose digits all were; also for "unquantised"


class Comparison(BaseModel):
    verdict: str  # better, same or worse
    noise: float  # a smaller gap between the two KLs means nothing


class Verification(BaseModel):
    """Figures are by variant: "stock", "kvq" (KVQ_PROFILE=none) and "profile"."""

    format_version: int = 1
    model: str
    dtype: str  # of the model's arithmetic, in every run
    tokens: int
    length: int
    fp8_query: bool  # under the stock attention
    attention: str
    cache: str = FP8  # the profile's
    profile_sha256: str | None  # as in the server's status
    recent_tokens: int  # 0 if kvq attends in no layer
    draft_tokens: int
    layers: int  # that attend
    engine_attention: dict[int, str]  # the layers that keep it, and why
    refusal: str | None  # why an engine would not start with this cache
    is_inside_window: bool  # too few tokens read the cache for a low KL to mean anything
    kl: dict[str, float]
    top1: dict[str, float]
    perplexity: dict[str, float]  # also for "unquantised"
    clipped: dict[str, int]
    against: dict[str, Comparison]  # the last variant against each of the others
    noise: float  # a smaller gap between the last two variants' KLs means nothing
    verdict: str  # the last variant against the one before, but "worse" if it is worse than stock
    max_kl: float  # the most that counts as enough
    flag_is_enough: bool | None  # of "kvq"; None where that was not measured, or inside the window
    positions: list[int]  # where each bin of kl_by_position starts
    kl_by_position: dict[str, list[float]]
    error_by_layer: dict[str, dict[int, float]]
    recall: Recall | None
    is_default_profile: bool = False  # "profile" was fitted here, as an engine would fit it
    fit_failure: str | None = None  # why the default has no profile for this model

    def kind_of(self, variant: str) -> str:
        """A profile goes by its format's name, or by "default" if it is FP8's default one."""
        if variant != "profile":
            return variant
        if self.cache != FP8:
            return self.cache
        return "default" if self.is_default_profile else variant
