"""What a recipe file holds."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator

from kvq_plugin.fit.recipes import RECIPES
from kvq_plugin.formats import kvq4
from kvq_plugin.profile.profile import DEFAULT_HEADROOM


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", str_to_lower=True, str_strip_whitespace=True)

    format_version: Literal[1] = 1
    recipe: str = Field(default="absmax", pattern=f"(?i)^({'|'.join(RECIPES)})$")
    per: str = Field(default="head", pattern="(?i)^(head|tensor)$")
    headroom: float = Field(default=DEFAULT_HEADROOM, ge=1, le=256)
    attention: str = Field(default="stock", pattern="(?i)^(kvq|stock)$")
    cache: str = Field(default="fp8", pattern=f"(?i)^(fp8|{kvq4.NAME})$")

    @model_validator(mode="after")
    def _imply(self) -> "Settings":
        """Only kvq's attention reads kvq4, and only shaped keys suit it."""
        if self.cache == kvq4.NAME:
            for name, implied in (("recipe", "precise"), ("attention", "kvq")):
                if name in self.model_fields_set and getattr(self, name) != implied:
                    raise ValueError(f"a {kvq4.NAME} cache needs the {name} {implied}")
                setattr(self, name, implied)
        return self
