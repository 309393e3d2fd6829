"""One parameter's optimizer state: new, saved and restored."""

from typing import Any

import torch
from torch import Tensor

from kvq_plugin.formats.fp8 import E4M3
from kvq_plugin.training import adamw_moments as codecs
from kvq_plugin.training import adamw_shards as shards
from kvq_plugin.training.adamw_op import moment_dtypes
from kvq_plugin.training.adamw_reference import Moments

# Every later release must load what an earlier one saved.
STATE_VERSION = 1

# "step", an int, and the fields of Moments.
State = dict[str, Any]


def new_state(param: Tensor, coat: bool) -> State:
    shard = shards.local(param)
    state: State = {"step": 0}
    for name, dtype in zip(Moments._fields, moment_dtypes(coat), strict=True):
        shape = (codecs.group_count(shard.numel()),) if _is_scale(name) else shard.shape
        state[name] = torch.zeros(shape, dtype=dtype, device=shard.device)
    return state


def saved_state(state: State, param: Tensor) -> State:
    if not shards.is_sharded(param):
        return state
    return state | {
        name: (shards.wrap_scales if _is_scale(name) else shards.wrap_codes)(state[name], param)
        for name in Moments._fields
    }


def restored_state(saved: State, param: Tensor, coat: bool) -> State:
    """A validated copy of `saved`, on `param`'s device."""
    state = new_state(param, coat)
    if not isinstance(saved, dict) or saved.keys() != state.keys():
        raise ValueError(f"its state must hold exactly {', '.join(state)}")
    step = saved["step"]
    if type(step) is not int or not 0 <= step < 2**62:
        raise ValueError(f"step must be an int of at least 0, not {step!r}")
    for name in Moments._fields:
        _restore(state[name], saved[name], name, param)
    _check_values(Moments(*(state[name] for name in Moments._fields)), coat)
    return state | {"step": step}


def _is_scale(name: str) -> bool:
    return name.endswith("_scale")


def _restore(target: Tensor, saved: object, name: str, param: Tensor) -> None:
    if not isinstance(saved, Tensor) or saved.dtype != target.dtype:
        found = saved.dtype if isinstance(saved, Tensor) else type(saved).__name__
        raise ValueError(f"{name} must be a tensor of {target.dtype}, not {found}")
    shape: tuple[int, ...] = target.shape
    if shards.is_sharded(param):
        shape = shards.saved_scales_shape(param) if _is_scale(name) else param.shape
    if saved.shape != shape:
        raise ValueError(f"{name} must have shape {list(shape)}, not {list(saved.shape)}")
    source = shards.local(saved).flatten()
    if shards.is_sharded(saved) != shards.is_sharded(param) or len(source) < target.numel():
        raise ValueError(f"{name} must be sharded as its parameter is")
    target.view(-1).copy_(source[: target.numel()])


def _check_values(moments: Moments, coat: bool) -> None:
    """Refuses values that a step never writes, and that would corrupt a whole group."""
    scales = {"exp_avg_scale": moments.exp_avg_scale}
    if coat:
        scales["exp_avg_sq_scale"] = moments.exp_avg_sq_scale
        if (moments.exp_avg_sq.view(torch.uint8) >= E4M3.nan_code).any():
            raise ValueError("exp_avg_sq must not be negative or NaN")
    elif not codecs.are_grids(moments.exp_avg_sq_scale):
        raise ValueError("exp_avg_sq_scale holds a value that is not a grid")
    for name, scale in scales.items():
        if not ((scale >= 0) & (scale * E4M3.max).isfinite()).all():
            raise ValueError(f"{name} must be finite and at least 0")
