"""FP8AdamW as a drop-in optimizer, and the weaknesses that its default arithmetic removes."""

import pytest
import torch
from torch import nn

from kvq_plugin.training import FP8AdamW
from support.tensors import FLOATS, assert_same_bytes

both_arithmetics = pytest.mark.parametrize("arithmetic", ["dithered", "coat"])


def last_update(make, gradients, **settings):
    """The update that the last of `gradients` causes, in units of the learning rate."""
    param = nn.Parameter(torch.zeros_like(gradients[0]))
    optimizer = make([param], lr=1.0, weight_decay=0.0, **settings)
    for gradient in gradients:
        param.data.zero_()
        param.grad = gradient
        optimizer.step()
    return -param.detach()


@both_arithmetics
def test_follows_adamw_through_groups_a_scheduler_and_missing_gradients(device, arithmetic):
    shapes = [(40, 33), (129,), (), (0, 3), (3, 5, 7)]
    starts = [torch.randn(shape, device=device) for shape in shapes]
    moves = []
    for make in (torch.optim.AdamW, lambda groups: FP8AdamW(groups, arithmetic=arithmetic)):
        torch.manual_seed(1)
        params = [nn.Parameter(start.clone()) for start in starts]
        optimizer = make([{"params": params[:2], "weight_decay": 2.0}])
        optimizer.add_param_group({"params": params[2:], "eps": 0.5, "weight_decay": 0.0})
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.01, 0.05], total_steps=41)
        for step in range(40):
            for param in params:
                param.grad = torch.randn_like(param) + 0.5
            if step % 3:
                params[1].grad = None
            optimizer.step()
            schedule.step()
        moves.append([param.detach() - start for param, start in zip(params, starts, strict=True)])
        assert [int(optimizer.state[param]["step"]) for param in params] == [40, 14, 40, 40, 40]
    for expected, actual in zip(*moves, strict=True):
        assert (actual - expected).norm() <= 0.06 * expected.norm()


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_the_first_step_is_adamws_in_fp32_rounded_once(device, dtype):
    ours = nn.Parameter(torch.randn(1000, device=device).to(dtype))
    theirs = nn.Parameter(ours.detach().float().clone())
    ours.grad = torch.randn_like(ours) * 1e-3
    theirs.grad = ours.grad.float()
    FP8AdamW([ours], lr=0.1).step()
    torch.optim.AdamW([theirs], lr=0.1).step()
    torch.testing.assert_close(ours.detach(), theirs.detach().to(dtype))


@both_arithmetics
def test_state_takes_at_most_2_1_bytes_a_parameter(arithmetic):
    model = nn.TransformerEncoderLayer(64, 4, 128)
    optimizer = FP8AdamW(model.parameters(), arithmetic=arithmetic)
    model(torch.randn(3, 64)).sum().backward()
    optimizer.step()
    held = [value for state in optimizer.state.values() for value in state.values()]
    size = sum(value.untyped_storage().nbytes() for value in held if torch.is_tensor(value))
    assert 2 < size / sum(param.numel() for param in model.parameters()) <= 2.1


@pytest.mark.parametrize("ratio", [1e-3, 1e-4, 1e-5])
def test_a_small_gradient_then_zeros_gives_an_ordinary_update(device, ratio):
    first = torch.full((128,), ratio, device=device)
    first[0] = 1
    gradients = [first, torch.zeros_like(first)]
    expected = last_update(torch.optim.AdamW, gradients)
    torch.testing.assert_close(last_update(FP8AdamW, gradients), expected, rtol=0.8, atol=0)
    assert last_update(FP8AdamW, gradients, arithmetic="coat").max() > 100


def test_the_second_moment_follows_a_gradient_that_falls(device):
    """Each step then shrinks it by a hundredth of the gap between two codes."""
    fallen = torch.full((128,), 0.1, device=device)
    fallen[0] = 1
    gradients = [torch.ones_like(fallen)] * 100 + [fallen] * 900
    settings = {"betas": (0.0, 0.999)}
    expected = last_update(torch.optim.AdamW, gradients, **settings)
    ours = last_update(FP8AdamW, gradients, **settings)
    torch.testing.assert_close(ours, expected, rtol=0.05, atol=0)
    assert last_update(FP8AdamW, gradients, arithmetic="coat", **settings)[1] < expected[1] / 2


def test_the_second_moment_of_noise_stays_true(device):
    """Four groups of even gradients, and four whose sizes span a factor of 100."""
    sizes = torch.stack([torch.ones(128), torch.logspace(-2, 0, 128)]).repeat(1, 4)
    gradients, settings = (torch.randn(3000, 2, 512) * sizes).to(device), {"betas": (0.0, 0.999)}
    expected = last_update(torch.optim.AdamW, gradients, **settings)
    even, uneven = (expected / last_update(FP8AdamW, gradients, **settings)) ** 2
    assert 0.96 < even.min() < even.max() < 1.04
    assert abs(uneven.mean() - 1) < 0.02
    assert uneven.std() < 0.2


def test_a_parameter_stops_once_its_gradient_does(device):
    """Rounding to nearest would hold its first moment at a subnormal code for ever."""
    busy = torch.ones(128, device=device)
    idle = torch.eye(128, device=device)[0]
    assert not last_update(FP8AdamW, [busy] + [idle] * 200)[1:].any()


@both_arithmetics
@pytest.mark.parametrize("bad", [float("nan"), float("inf"), -float("inf"), 1e30])
def test_a_non_finite_gradient_spoils_only_its_own_element(device, arithmetic, bad):
    spoiled, clean = torch.randn(1, 4, 512, device=device).repeat(2, 1, 1)
    clean[:, 5] = spoiled[:, 5] = 0
    spoiled[1, 5] = bad
    expected, actual = (
        last_update(FP8AdamW, [*gradients], arithmetic=arithmetic) for gradients in (clean, spoiled)
    )
    assert actual[5].isnan()
    actual[5] = expected[5]
    assert_same_bytes(actual, expected)


def test_any_memory_format_gives_the_same_bytes(device):
    start, gradients = torch.randn(8, 6, 3, 3, device=device), torch.randn(3, 8, 6, 3, 3)
    gaps = torch.zeros(8, 6, 3, 6, device=device)
    values = [start.clone(), start.to(memory_format=torch.channels_last), gaps[..., ::2]]
    params = [nn.Parameter(value.copy_(start)) for value in values]
    optimizer = FP8AdamW(params)
    for gradient in gradients.to(device):
        for param in params:
            param.grad = gradient.mT.contiguous().mT
        optimizer.step()
    for param in params[1:]:
        assert_same_bytes(param.detach(), params[0].detach())
    assert not gaps[..., 1::2].any()
    assert not torch.equal(params[0], start)


def test_a_closure_is_called_with_gradients_on():
    param = nn.Parameter(torch.ones(3))

    def closure():
        (loss := param.square().sum()).backward()
        return loss

    with torch.no_grad():
        assert FP8AdamW([param], lr=torch.tensor(0.5)).step(closure) == 3
    assert (param < 0.51).all()


def test_autograd_notices_the_step(device):
    param = nn.Parameter(torch.ones(3, device=device))
    loss = param.square().sum()
    loss.backward(retain_graph=True)
    FP8AdamW([param]).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_compiled_training_step_compiles_once():
    param, graphs = nn.Parameter(torch.ones(3)), []
    optimizer = FP8AdamW([param])

    @torch.compile(backend=lambda graph, _: graphs.append(graph) or graph)
    def train(x):
        param.grad = x * 2
        optimizer.step()

    for _ in range(4):
        train(torch.ones(3))
    assert (optimizer.state[param]["step"], len(graphs)) == (4, 1)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"lr": -1}, "lr must be finite and at least 0"),
        ({"eps": float("nan")}, "eps must be finite"),
        ({"weight_decay": float("inf")}, "weight_decay must be finite"),
        ({"betas": (0.9, 1.0)}, "beta2 must be at least 0 and below 1"),
        ({"betas": 0.9}, "betas a pair"),
        ({"arithmetic": "fast"}, "arithmetic must be 'dithered' or 'coat'"),
        ({"maximize": True}, "no amsgrad or maximize"),
        ({"params": [torch.ones(1)] * 2}, "appears twice"),
    ],
)
@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_a_bad_group_is_not_added(settings, message):
    optimizer = FP8AdamW([torch.ones(1)])
    with pytest.raises(ValueError, match=message):
        optimizer.add_param_group({"params": [torch.ones(1)], **settings})
    assert len(optimizer.param_groups) == 1


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda group, layer: group.update(lr=float("nan")), "lr must be finite"),
        (lambda group, layer: group.update(arithmetic="coat"), "arithmetic cannot change"),
        (lambda group, layer: layer.double(), "a parameter must be bfloat16"),
        (lambda group, layer: setattr(layer.bias, "data", torch.ones(9)), "device or size"),
        (
            lambda group, layer: setattr(layer.bias, "grad", torch.ones(4).to_sparse()),
            "a gradient must be dense",
        ),
    ],
)
def test_a_refused_step_changes_no_group(spoil, message):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    optimizer = FP8AdamW([{"params": layer.parameters()} for layer in model])
    model(torch.ones(4)).sum().backward()
    optimizer.step()
    before = model[0].weight.clone()
    spoil(optimizer.param_groups[1], model[1])
    with pytest.raises(ValueError, match=message):
        optimizer.step()
    assert torch.equal(model[0].weight, before)
    assert optimizer.state[model[0].weight]["step"] == 1


@pytest.mark.gpu
class TestOnGpu:
    def stepped_once(self, shapes, devices=("cuda",)):
        params = [torch.randn(shape, device=one) for shape in shapes for one in devices]
        for param in params:
            param.grad = torch.randn_like(param)
        optimizer = FP8AdamW(params)
        optimizer.step()
        return optimizer

    def test_many_tensors_take_one_launch_and_no_memory(self):
        optimizer = self.stepped_once([(size * 100 + 1,) for size in range(300)])
        torch.cuda.synchronize()
        allocations = torch.cuda.memory_stats()["allocation.all.allocated"]
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            optimizer.step()
            torch.cuda.synchronize()
        on_gpu = [event for event in profile.events() if event.device_type.name == "CUDA"]
        (launch,) = (event.name for event in on_gpu if not event.is_user_annotation)
        assert "adamw_kernel" in launch
        assert torch.cuda.memory_stats()["allocation.all.allocated"] == allocations

    def test_one_group_may_span_devices(self):
        optimizer = self.stepped_once([(5,)], devices=("cuda", "cpu"))
        assert [state["exp_avg"].device.type for state in optimizer.state.values()] == [
            "cuda",
            "cpu",
        ]

    @pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
    def test_refuses_to_be_captured(self):
        optimizer = self.stepped_once([(5,)])
        with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(RuntimeError, match="graph"):
            optimizer.step()
