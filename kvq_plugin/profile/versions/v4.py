"""Version 4: version 3, plus four tables for each MLA layer whose rotary part is shaped."""

from dataclasses import replace
from typing import Any

from kvq_plugin.profile.profile import Profile
from kvq_plugin.profile.versions import v2, v3
from kvq_plugin.shaping.latent import LatentShaping
from kvq_plugin.text_formats import validated

TABLES = ("bias", "gain", "key_scale", "query_scale")


class Header(v3.Header):
    shaped_latent_layers: list[int] | None = None


def read(fields: Any, tensors: Any) -> Profile:
    shaped = sorted(set(validated(Header, fields).shaped_latent_layers or ()))
    names = {index: {table: v2.table_name(index, table) for table in TABLES} for index in shaped}
    profile = v3.read(fields, tensors, [one for own in names.values() for one in own.values()])
    shaping = {
        index: LatentShaping(**{table: v2.read_table(tensors, one) for table, one in own.items()})
        for index, own in names.items()
    }
    return replace(profile, shaping={**profile.shaping, **shaping})
