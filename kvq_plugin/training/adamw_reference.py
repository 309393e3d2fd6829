"""One AdamW step over byte-sized moments, in plain PyTorch: the specification and the CPU path."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from kvq_plugin.formats.rounding import narrow
from kvq_plugin.training import adamw_moments as codecs
from kvq_plugin.training.adamw_moments import GROUP_SIZE

# Bounds the fp32 temporaries, which would otherwise be far larger than the state.
_GROUPS_AT_ONCE = 2**11


class Rule(NamedTuple):
    """The update rule's hyperparameters."""

    lr: float
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    coat: bool


class Moments(NamedTuple):
    """A code for each element, and a scale for each group."""

    exp_avg: Tensor
    exp_avg_scale: Tensor
    exp_avg_sq: Tensor
    exp_avg_sq_scale: Tensor


def step_tensor(param: Tensor, grad: Tensor, moments: Moments, step: int, rule: Rule) -> None:
    for group in range(0, codecs.group_count(param.numel()), _GROUPS_AT_ONCE):
        groups = slice(group, group + _GROUPS_AT_ONCE)
        step_groups(param, grad, moments, step, rule, groups)


def step_groups(
    param: Tensor, grad: Tensor, moments: Moments, step: int, rule: Rule, groups: slice
) -> None:
    elements = slice(groups.start * GROUP_SIZE, groups.stop * GROUP_SIZE)
    param, grad = param.view(-1)[elements], grad.view(-1)[elements]
    m_codes = moments.exp_avg.view(torch.uint8).view(-1)[elements]
    v_codes = moments.exp_avg_sq.view(torch.uint8).view(-1)[elements]
    m_scale = moments.exp_avg_scale.view(-1, 1)[groups]
    v_scale = moments.exp_avg_sq_scale.view(-1, 1)[groups]

    decode_v = codecs.decode_e4m3 if rule.coat else codecs.decode_on_grid
    m, v = codecs.decode_e4m3(_rows(m_codes), m_scale), decode_v(_rows(v_codes), v_scale)
    m, v = _update_moments(m, v, _rows(grad).float(), rule)
    updated = narrow(_update_param(_rows(param).float(), m, v, step, rule), param.dtype)

    if rule.coat:
        encoded = *codecs.encode_nearest(m), *codecs.encode_nearest(v)
    else:
        index = torch.arange(m.numel(), device=m.device).view_as(m) + elements.start
        noise = codecs.dither(index, step)
        encoded = *codecs.encode_dithered(m, noise), *codecs.encode_on_grid(v, noise)
    targets = (param, m_codes, m_scale, v_codes, v_scale)
    for target, rows in zip(targets, (updated, *encoded), strict=True):
        target.view(-1).copy_(rows.view(-1)[: len(target)])


def _rows(x: Tensor) -> Tensor:
    """One group a row. The last is padded with zeros, which do not affect its scale."""
    return torch.nn.functional.pad(x, (0, -len(x) % GROUP_SIZE)).view(-1, GROUP_SIZE)


def _update_moments(m: Tensor, v: Tensor, g: Tensor, rule: Rule) -> tuple[Tensor, Tensor]:
    m = rule.beta1 * m + (1 - rule.beta1) * g
    v = rule.beta2 * v + (1 - rule.beta2) * g * g
    # Where a moment is not finite, m keeps a NaN and v a 0. Neither reaches its group's scale.
    m = m + v * 0
    return m, v.masked_fill(m.isnan(), 0)


def _update_param(p: Tensor, m: Tensor, v: Tensor, step: int, rule: Rule) -> Tensor:
    correction1 = 1 - rule.beta1**step
    correction2 = v.new_full((1,), math.sqrt(1 - rule.beta2**step))
    # Torch's fp32 square root is not correctly rounded on every processor.
    root = v.double().sqrt().float()
    direction = m / ((root / correction2 + rule.eps) * correction1)
    return p - rule.lr * (direction + rule.weight_decay * p)
