"""Version 2: version 1, plus five tables for each shaped layer."""

import math
from collections.abc import Collection
from typing import Any

from torch import Tensor

from kvq_plugin.errors import InputError
from kvq_plugin.profile.profile import Profile
from kvq_plugin.profile.versions import v1
from kvq_plugin.shaping.transform import Shaping
from kvq_plugin.text_formats import validated

TABLES = ("offset", "gain", "mixing", "feedback", "key_scale")
_MAX_TABLE_VALUES = 2**26


class Header(v1.Header):
    shaped_layers: list[int] | None = None


def read(fields: Any, tensors: Any) -> Profile:
    return read_shaped(validated(Header, fields), tensors)


def read_shaped(header: Header, tensors: Any, others: Collection[str] = ()) -> Profile:
    """`others` names the tensors that a later version adds."""
    shaped = sorted(set(header.shaped_layers or ()))
    names = {table_name(index, table) for index in shaped for table in TABLES}
    layers = v1.read_layers(header, tensors, names.union(others))
    shaping = {
        index: Shaping(**{table: read_table(tensors, table_name(index, table)) for table in TABLES})
        for index in shaped
    }
    return Profile(layers, *header.origin(), shaping)


def read_table(tensors: Any, name: str) -> Tensor:
    if name not in tensors.keys():  # noqa: SIM118  It is not a dict.
        raise InputError(f"has no {name}")
    if math.prod(tensors.get_slice(name).get_shape()) > _MAX_TABLE_VALUES:
        raise InputError(f"{name} is larger than the limit of {_MAX_TABLE_VALUES:,} values")
    table: Tensor = tensors.get_tensor(name)
    return table.clone()  # The copy lets go of the file's mapping.


def table_name(index: int, table: str) -> str:
    return f"layers.{index}.shaping.{table}"
