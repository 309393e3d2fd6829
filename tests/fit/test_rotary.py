import pytest
import torch

from kvq_plugin.fit.rotary import measure_rotations
from kvq_plugin.sources.huggingface.model import load_model
from support.architectures import save_qwen3_5
from support.models import save_model

LAST_SHIFT = 900
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0}


def measured(folder, model_type, **overrides):
    save_model(folder, model_type, num_hidden_layers=2, initializer_range=0.1, **overrides)
    model = load_model(str(folder), device="cpu")
    return model, measure_rotations(model, 7, last_shift=LAST_SHIFT, max_model_len=1024)


@pytest.mark.parametrize(
    ("model_type", "overrides", "pairs"),
    [
        ("llama", {"rope_parameters": YARN}, ["halves"] * 2),
        ("gpt_neox", {}, ["halves"] * 2),  # a quarter of the channels
        ("cohere", {}, ["adjacent"] * 2),
        ("llama4_text", {"no_rope_layers": [1, 0], "moe_layers": [], "intermediate_size_mlp": 64},
         ["adjacent", None]),
        ("smollm3", {"no_rope_layers": [1, 0]}, ["halves", None]),
    ],
)  # fmt: skip
@torch.inference_mode()
def test_turned_keys_are_those_that_the_model_makes_there(tmp_path, model_type, overrides, pairs):
    model, rotations = measured(tmp_path, model_type, **overrides)
    assert [one.pairs for one in rotations.values()] == pairs

    def keys_from(first):
        keys = []

        def tap(_, q, k, v, attend):
            keys.append(k)
            return attend(q, k, v)

        model.run(tap, list(range(20)), first + torch.arange(20))
        return keys

    for turn, near, far in zip(
        rotations.values(), keys_from(0), keys_from(LAST_SHIFT), strict=True
    ):
        torch.testing.assert_close(turn.to_the_end(near), far, atol=0.01, rtol=0)


@torch.inference_mode()
def test_learned_positions_are_not_taken_for_a_rotation(tmp_path):
    assert [one.pairs for one in measured(tmp_path, "gpt2")[1].values()] == [None, None]


@torch.inference_mode()
def test_the_mean_moment_is_that_of_the_turned_vectors(tmp_path):
    turn, x = measured(tmp_path, "llama")[1][0], torch.randn(64, dtype=torch.float64)
    turned = x * turn.cos + x[turn.partner] * turn.sin
    torch.testing.assert_close(turn.mean_vector(x), turned.mean(0))
    torch.testing.assert_close(turn.mean_moment(x.outer(x)), turned.T @ turned / len(turned))


@pytest.mark.parametrize(("is_hybrid", "probed"), [(False, 192 + 4), (True, 192 + 4 + 2 * 192)])
@torch.inference_mode()
def test_each_position_runs_alone_only_where_a_state_sets_tokens_apart(
    tmp_path, monkeypatch, is_hybrid, probed
):
    folder = save_qwen3_5(tmp_path, multimodal=False) if is_hybrid else save_model(tmp_path)
    model, counts = load_model(str(folder), device="cpu"), []
    run = type(model).run

    def counted(self, tap, tokens, positions):
        counts.append(positions.numel())
        return run(self, tap, tokens, positions)

    monkeypatch.setattr(type(model), "run", counted)
    rotations = measure_rotations(model, 7, last_shift=LAST_SHIFT, max_model_len=1024)
    assert ({one.pairs for one in rotations.values()}, sum(counts)) == ({"halves"}, probed)
