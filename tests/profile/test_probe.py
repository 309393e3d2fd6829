"""The probe in a profile: what it keeps, and what it tells apart."""

import dataclasses

import pytest
import torch

import kvq_plugin as kvq
from kvq_plugin.engines.live.probing import MAX_DISTANCE
from kvq_plugin.fit.probe import run_probe
from kvq_plugin.profile.digest import digest
from kvq_plugin.profile.native import save_profile
from kvq_plugin.profile.probe import Probe, distance, is_reordered
from kvq_plugin.sources.huggingface.model import load_model
from support.commands import succeed
from support.models import make_profile, save_model_with_key_offsets
from support.other_weights import fine_tuned_copy, reordered_copy


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("probe")
    model = save_model_with_key_offsets(folder / "model")
    succeed("calibrate", model, "--recipe=precise", "--attention=kvq", "-o", folder / "p")
    return model, kvq.load_profile(folder / "p")


def compared(model, profile, dtype="bfloat16"):
    """The last layer's distance, and whether each layer is reordered."""
    live = run_probe(load_model(str(model), dtype=dtype), profile.probe.tokens, profile)
    pairs = [(live.keys[index], rows.float()) for index, rows in profile.probe.keys.items()]
    return distance(*pairs[-1]), [is_reordered(*pair) for pair in pairs]


def test_rounding_a_fine_tune_and_another_order_are_told_apart(fitted, tmp_path):
    model, profile = fitted
    same, tuned = (
        compared(model, profile),
        compared(fine_tuned_copy(model, tmp_path / "a"), profile),
    )
    assert same[0] < MAX_DISTANCE / 2 < MAX_DISTANCE < tuned[0]
    assert same[1] == tuned[1] == [False] * 3
    assert compared(reordered_copy(model, tmp_path / "b"), profile)[1] == [True] * 3


@pytest.mark.parametrize("head_size", [16, 64, 256])
def test_unrelated_keys_are_not_taken_for_another_order_but_noisy_ones_are(head_size):
    stored, unrelated, noise = torch.randn(3, 16, 4, head_size)
    signs = torch.randint(2, (head_size,)) * 2 - 1
    assert not is_reordered(unrelated, stored)
    assert not is_reordered(stored * 1.5, stored)
    assert is_reordered((stored + noise / 5)[..., torch.randperm(head_size)] * signs, stored)


def test_nan_is_far_and_not_reordered():
    stored = torch.randn(16, 2, 8)
    assert 1 < distance(stored * torch.nan, stored) < 10
    assert not is_reordered(stored * torch.nan, stored)


def test_it_holds_none_of_the_users_text_and_few_layers_without_shaping(tmp_path):
    model = save_model_with_key_offsets(tmp_path / "model", num_hidden_layers=12)
    (tmp_path / "text").write_text("z" * 300)
    succeed("calibrate", model, "--text", tmp_path / "text", "-o", tmp_path / "p")
    probe = kvq.load_profile(tmp_path / "p").probe
    assert "z" * 3 not in "".join(
        load_model(str(model)).tokenizer.convert_ids_to_tokens(probe.tokens)
    )
    assert (list(probe.keys), list(probe.values)) == ([], [3, 7, 11])


def test_it_and_latent_layers_are_saved_and_leave_the_digest_alone(tmp_path):
    probe = Probe((1, 2), {0: torch.randn(2, 2, 8)}, {2: torch.randn(2, 2, 4).bfloat16()})
    profile = dataclasses.replace(make_profile(), probe=probe, latent_layers=frozenset({1}))
    save_profile(profile, tmp_path / "p")
    loaded = kvq.load_profile(tmp_path / "p")
    assert (loaded.probe.tokens, loaded.latent_layers) == ((1, 2), {1})
    assert loaded.probe.keys[0].equal(probe.keys[0])
    assert loaded.probe.values[2].equal(probe.values[2])
    assert digest(loaded) == digest(make_profile())


@pytest.mark.parametrize(
    "probe",
    [
        Probe((), {}, {}),
        Probe((256,), {}, {}),
        Probe((-1,), {}, {}),
        Probe((1,) * 65, {}, {}),
        Probe((1,), {0: torch.ones(2, 2, 8)}, {}),
        Probe((1,), {}, {0: torch.ones(1, 8)}),
    ],
)
def test_one_that_could_not_be_run_is_refused(probe):
    with pytest.raises(ValueError, match="its probe must"):
        dataclasses.replace(make_profile(vocabulary=256), probe=probe)
