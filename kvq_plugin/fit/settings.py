"""What a recipe file holds."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from kvq_plugin.fit.recipes import RECIPES
from kvq_plugin.profile.profile import DEFAULT_HEADROOM


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", str_to_lower=True, str_strip_whitespace=True)

    format_version: Literal[1] = 1
    recipe: str = Field(default="absmax", pattern=f"(?i)^({'|'.join(RECIPES)})$")
    per: str = Field(default="head", pattern="(?i)^(head|tensor)$")
    headroom: float = Field(default=DEFAULT_HEADROOM, ge=1, le=256)
    attention: str = Field(default="stock", pattern="(?i)^(kvq|stock)$")
