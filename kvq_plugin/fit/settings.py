"""What a recipe file holds."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator

from kvq_plugin.formats.cache_format import CacheFormat
from kvq_plugin.formats.registry import FITTED
from kvq_plugin.profile.profile import DEFAULT_HEADROOM


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", str_to_lower=True, str_strip_whitespace=True)

    format_version: Literal[1] = 1
    recipe: str = Field(default="absmax", pattern="(?i)^(absmax|precise)$")
    per: str = Field(default="head", pattern="(?i)^(head|tensor)$")
    headroom: float = Field(default=DEFAULT_HEADROOM, ge=1, le=256)
    attention: str = Field(default="stock", pattern="(?i)^(kvq|stock)$")
    cache: str = Field(default="fp8", pattern=f"(?i)^({'|'.join(FITTED)})$")

    @property
    def format(self) -> CacheFormat:
        return FITTED[self.cache]

    @model_validator(mode="after")
    def _imply(self) -> "Settings":
        """A format that needs a profile needs shaped keys, and only kvq's attention reads it."""
        if self.format.needs_profile:
            for name, implied in (("recipe", "precise"), ("attention", "kvq")):
                if name in self.model_fields_set and getattr(self, name) != implied:
                    raise ValueError(f"a {self.cache} cache needs the {name} {implied}")
                setattr(self, name, implied)
        return self
