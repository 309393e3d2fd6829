"""Saving and resuming."""

import copy
import io
from pathlib import Path

import pytest
import torch
from torch import nn

from kvq_plugin.training import FP8AdamW
from support.tensors import E4M3, FLOATS, assert_same_bytes


def new_optimizer(device="cpu", **settings):
    """Each dtype in each arithmetic, and one parameter that never has a gradient."""

    def params():
        return [nn.Parameter(torch.randn(3, 70).to(device, dtype)) for dtype in FLOATS]

    frozen = nn.Parameter(torch.ones(2, device=device), requires_grad=False)
    groups = [{"params": params()}, {"params": [*params(), frozen], "arithmetic": "coat"}]
    return FP8AdamW(groups, **settings)


def params_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def random_gradients(steps):
    return torch.randn(steps, 6, 3, 70) * torch.logspace(-3, 1, 70)


def train(optimizer, gradients):
    for step in gradients:
        for param, gradient in zip(params_of(optimizer)[:-1], step, strict=True):
            param.grad = gradient.to(param)
        optimizer.step()
    return optimizer


def checkpoint(optimizer):
    params = [param.detach() for param in params_of(optimizer)]
    file = io.BytesIO()
    torch.save({"params": params, "optimizer": optimizer.state_dict()}, file)
    return torch.load(io.BytesIO(file.getvalue()), map_location="cpu", weights_only=True)


def resumed(saved, device="cpu"):
    optimizer = new_optimizer(device)
    for param, value in zip(params_of(optimizer), saved["params"], strict=True):
        param.data.copy_(value)
    optimizer.load_state_dict(saved["optimizer"])
    return optimizer


def assert_same(actual, expected):
    if torch.is_tensor(expected):
        assert actual.dtype == expected.dtype
        assert_same_bytes(actual, expected)
    elif isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        assert_same([actual[key] for key in expected], list(expected.values()))
    elif isinstance(expected, list):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    else:
        assert actual == expected


def test_resumes_bit_for_bit_on_any_device(device):
    gradients = random_gradients(8)
    gradients[1, :, 0, 0] = float("inf")
    original = train(new_optimizer(lr=0.1, betas=(0.8, 0.99)), gradients[:4])
    restored = resumed(checkpoint(original), device)
    for state in restored.state.values():
        assert (state["exp_avg"].dtype, state["exp_avg_sq"].itemsize) == (E4M3, 1)
    assert_same(*(checkpoint(train(one, gradients[4:])) for one in (restored, original)))


def test_version_1_still_loads_and_steps_as_it_did(device):
    """Never regenerate this file: it stands for the checkpoints that users hold."""
    stored = torch.load(Path(__file__).with_name("adamw_version_1.pt"), weights_only=True)
    optimizer = train(resumed(stored["checkpoint"], device), stored["next_gradients"])
    assert_same(checkpoint(optimizer)["params"], stored["next_params"])


def test_a_deep_copy_carries_on():
    original, gradients = train(new_optimizer(), random_gradients(2)), random_gradients(2)
    copied = copy.deepcopy(original)
    assert_same(*(checkpoint(train(one, gradients)) for one in (copied, original)))


def test_loading_shares_no_memory_and_keeps_the_users_hooks():
    source, target = train(new_optimizer(), random_gradients(2)), new_optimizer()
    before, seen = checkpoint(source), []
    target.register_load_state_dict_pre_hook(lambda _, wrapped: wrapped["inner"])
    target.register_load_state_dict_post_hook(lambda optimizer: seen.append(len(optimizer.state)))
    target.load_state_dict({"inner": source.state_dict()})
    train(target, random_gradients(1))
    assert seen == [6]
    assert_same(checkpoint(source), before)


def changed(key, name, change):
    return lambda saved: saved["state"][key].update({name: change(saved["state"][key][name])})


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda saved: saved.pop("state"), "must hold state and param_groups"),
        (lambda saved: saved["param_groups"][1].update(state_version=2), "state_version 1, not 2"),
        (lambda saved: saved["param_groups"][0].pop("state_version"), "did not save it"),
        (lambda saved: saved["param_groups"][1].update(lr=-1), "lr must be finite"),
        (lambda saved: saved["param_groups"].pop(), r"hold \[3\] parameters, not \[3, 4\]"),
        (lambda saved: saved["state"][5].pop("exp_avg"), "parameter 5: its state must hold"),
        (changed(5, "step", lambda _: -1), "parameter 5: step must be an int of at least 0"),
        (changed(2, "exp_avg", lambda x: x.float()), "exp_avg must be a tensor of .*e4m3fn"),
        (changed(2, "exp_avg_sq", lambda x: x.T), r"shape \[3, 70\], not \[70, 3\]"),
        (changed(2, "exp_avg_scale", lambda x: x / 0), "exp_avg_scale must be finite"),
        (changed(2, "exp_avg_sq_scale", lambda x: x | 31), "not a grid"),
        (changed(5, "exp_avg_sq_scale", lambda x: -x), "exp_avg_sq_scale must be finite"),
        (changed(5, "exp_avg_sq", lambda x: (-x.float()).to(E4M3)), "must not be negative"),
    ],
)
def test_a_bad_state_dict_changes_nothing(spoil, message):
    saved = checkpoint(train(new_optimizer(lr=0.5), random_gradients(2)))["optimizer"]
    optimizer = train(new_optimizer(), random_gradients(1))
    before = checkpoint(optimizer)
    spoil(saved)
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(saved)
    assert_same(checkpoint(optimizer), before)
