"""AdamW whose two moments take a byte each."""

from collections.abc import Callable, Iterator
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from kvq_plugin.ops.checks import require_float
from kvq_plugin.training import adamw_shards as shards
from kvq_plugin.training.adamw_op import check_rule, moment_dtypes
from kvq_plugin.training.adamw_reference import Moments, Rule
from kvq_plugin.training.adamw_state import (
    STATE_VERSION,
    State,
    new_state,
    restored_state,
    saved_state,
)

Group = dict[str, Any]
# A parameter, this rank's parts of it and of its gradient, and its state if it has any.
Work = tuple[Tensor, Tensor, Tensor, State | None]

_moments_of = itemgetter(*Moments._fields)


class FP8AdamW(torch.optim.Optimizer):
    """`torch.optim.AdamW` with 2.06 bytes of state a parameter, stepped by one fused kernel.

    `arithmetic="dithered"` rounds both moments without bias, and never rounds the second to zero.
    `"coat"` is COAT's plain arithmetic: both moments in E4M3, rounded to nearest.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        *,
        arithmetic: str = "dithered",
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "arithmetic": arithmetic,
            # In each group, because torch.distributed.checkpoint drops other top-level keys.
            "state_version": STATE_VERSION,
        }
        _rule_of(defaults)
        super().__init__(params, defaults)

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        group = self.param_groups.pop()
        _rule_of(group)
        if len(set(group["params"])) != len(group["params"]):
            raise ValueError("a parameter appears twice in one group")
        self.param_groups.append(group)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Step every parameter that has a gradient. Returns what `closure` does."""
        with torch.enable_grad():
            loss = closure() if closure else None
        # Every group is checked before the first is changed.
        batches = [batch for group in self.param_groups for batch in self._plan(group)]
        with torch.no_grad():
            for rule, batch in batches:
                self._launch(rule, batch)
        return loss

    def _plan(self, group: Group) -> list[tuple[Rule, list[Work]]]:
        """Validates the group's parameters, and batches them by device."""
        rule = _rule_of(group)
        scale_dtype = moment_dtypes(rule.coat)[-1]
        batches: dict[torch.device, list[Work]] = {}
        for param in group["params"]:
            if (grad := param.grad) is None:
                continue
            shard, state = param, self.state.get(param)
            if type(param) is not torch.nn.Parameter and shards.is_sharded(param):
                shard, grad = shards.local(param), _local_gradient(param, grad)
            require_float(shard.dtype, "a parameter")
            if grad.layout != torch.strided or grad.dtype != shard.dtype:
                raise ValueError("a gradient must be dense, and of its parameter's dtype")
            device = shard.device
            if state:
                codes = state["exp_avg"]
                if codes.device != device or codes.numel() != shard.numel():
                    raise ValueError("a parameter has changed its device or size since it stepped")
                if state["exp_avg_sq_scale"].dtype != scale_dtype:
                    raise ValueError("a group's arithmetic cannot change once it has stepped")
            batches.setdefault(device, []).append((param, shard, grad, state))
        on_gpu = any(device.type == "cuda" for device in batches)
        if on_gpu and torch.cuda.is_current_stream_capturing():
            raise RuntimeError("FP8AdamW counts steps on the host, so a graph cannot capture it")
        return [(rule, batch) for batch in batches.values()]

    def _launch(self, rule: Rule, batch: list[Work]) -> None:
        params, values, grads, found = zip(*batch, strict=True)
        states = [
            state or self._init_state(param, rule)
            for param, state in zip(params, found, strict=True)
        ]
        # State follows the logical order of elements, so it suits any memory format.
        staged = [value.contiguous() for value in values]
        steps = [state["step"] + 1 for state in states]
        torch.ops.kvq.adamw_step.default(
            torch.tensor(steps, device="cpu"),
            staged,
            [grad.contiguous() for grad in grads],
            *zip(*map(_moments_of, states), strict=True),
            *rule,
        )
        for state, step, value, copy in zip(states, steps, values, staged, strict=True):
            state["step"] = step
            if copy is not value:
                value.copy_(copy)
        # So that autograd refuses a backward pass through the old values.
        torch.autograd.graph.increment_version(params)

    def _init_state(self, param: Tensor, rule: Rule) -> State:
        state = self.state[param] = new_state(param, rule.coat)
        return state

    def state_dict(self) -> dict[str, Any]:
        """Torch's usual form. The moments stay quantised."""
        with self.register_state_dict_post_hook(FP8AdamW._export_state, prepend=True):
            return super().state_dict()

    def _export_state(self: Any, saved: dict[str, Any]) -> None:
        for key, param, _ in _saved_params(self.param_groups, saved):
            saved["state"][key] = saved_state(saved["state"][key], param)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Resume from a copy of `state_dict`. A bad one raises ValueError and changes nothing."""
        restored: dict[Tensor, State] = {}

        # Torch would cast the state to each parameter's dtype, so these hooks bypass that.
        def remove_state(_: object, saved: dict[str, Any]) -> dict[str, Any]:
            restored.update(_restore(self.param_groups, saved))
            return saved | {"state": {}}

        def install_state(_: object) -> None:
            self.state.update(restored)

        with (
            self.register_load_state_dict_pre_hook(remove_state),
            self.register_load_state_dict_post_hook(install_state, prepend=True),
        ):
            super().load_state_dict(state_dict)


def _rule_of(group: Group) -> Rule:
    """The group's hyperparameters, validated. A scheduler may have changed them."""
    if group.get("arithmetic") not in ("dithered", "coat"):
        raise ValueError(
            f"arithmetic must be 'dithered' or 'coat', not {group.get('arithmetic')!r}"
        )
    if group.get("amsgrad") or group.get("maximize"):
        raise ValueError("FP8AdamW has no amsgrad or maximize")
    try:
        beta1, beta2 = group["betas"]
        lr, eps, decay = (float(group[name]) for name in ("lr", "eps", "weight_decay"))
        rule = Rule(lr, float(beta1), float(beta2), eps, decay, group["arithmetic"] == "coat")
    except (KeyError, TypeError, ValueError):
        raise ValueError("lr, eps and weight_decay must be numbers, and betas a pair") from None
    check_rule(rule)
    return rule


def _local_gradient(param: Any, grad: Any) -> Tensor:
    if grad.placements != param.placements:
        grad = grad.redistribute(placements=param.placements)
    return shards.local(grad)


def _saved_params(
    groups: list[Group], saved: dict[str, Any]
) -> Iterator[tuple[Any, Tensor, Group]]:
    """The key, the parameter and the saved group of each state in a state dict."""
    for group, saved_group in zip(groups, saved["param_groups"], strict=True):
        for param, key in zip(group["params"], saved_group["params"], strict=True):
            if saved["state"].get(key):
                yield key, param, saved_group


def _restore(groups: list[Group], saved: dict[str, Any]) -> dict[Tensor, State]:
    if not {"state", "param_groups"} <= saved.keys():
        raise ValueError("a state dict must hold state and param_groups")
    for group in saved["param_groups"]:
        if "state_version" not in group:
            raise ValueError("this state dict has no state_version, so FP8AdamW did not save it")
        if (version := group["state_version"]) != STATE_VERSION:
            raise ValueError(f"this kvq reads state_version {STATE_VERSION}, not {version!r}")
        _rule_of(group)
    sizes, found = ([len(g["params"]) for g in each] for each in (groups, saved["param_groups"]))
    if found != sizes:
        raise ValueError(f"the state dict's groups hold {found} parameters, not {sizes}")
    restored = {}
    for key, param, group in _saved_params(groups, saved):
        try:
            restored[param] = restored_state(saved["state"][key], param, _rule_of(group).coat)
        except ValueError as error:
            raise ValueError(f"parameter {key}: {error}") from None
    return restored
