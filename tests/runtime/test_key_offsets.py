"""Whatever offsets the keys have, reading recent ones unrounded must not add error."""

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

import kvq_plugin as kvq
from kvq_plugin.evaluate.fp8_attention import Fp8Attention, Reading
from kvq_plugin.evaluate.verify import score
from kvq_plugin.ops.attention.window import DEFAULT_TOKENS
from kvq_plugin.sources.huggingface import tap
from kvq_plugin.sources.huggingface.model import load_model
from kvq_plugin.sources.text import VERIFICATION_TEXT
from support.commands import succeed
from support.models import save_model

# A channel's offset, and how much smaller its own variation is made. Q makes up for that.
CHANNELS = st.dictionaries(
    st.integers(0, 63),
    st.tuples(st.floats(-2000, 2000), st.sampled_from([1, 4, 16, 64])),
    min_size=1,
    max_size=12,
)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return load_model(str(save_model(tmp_path_factory.mktemp("model"), initializer_range=0.06)))


def with_offsets(attention, channels):
    """Exact attention does not change."""
    offset, gain = torch.zeros(64), torch.ones(64)
    offset[list(channels)], gain[list(channels)] = torch.tensor(list(channels.values())).float().T
    return lambda layer, q, k, v, attend: attention(layer, q * gain, k / gain + offset, v, attend)


@settings(max_examples=20)
@given(CHANNELS)
@example({63: (214, 64)})  # It always rounds to 208.
@example({63: (216, 16)})  # It rounds to 208 or 224.
@example({63: (1000, 1)})  # It clips.
@example(dict.fromkeys(range(64), (-100, 1)))
def test_the_flag_alone_is_never_worse_than_stock(model, channels):
    readings = {"stock": Reading(fp8_query=True), "kvq": Reading(False, DEFAULT_TOKENS)}
    taps = {name: with_offsets(Fp8Attention(None, one), channels) for name, one in readings.items()}
    with torch.inference_mode():
        kl = score(model, list(VERIFICATION_TEXT.read_bytes()[:256]), taps, None)[0]
    _, stock, ours = kl.mean(1).tolist()
    assert ours < 1.1 * stock


def test_the_window_adds_no_error_to_feedback_that_is_left_with_the_offsets(tmp_path, monkeypatch):
    """As in a layer with sinks. Keeping only some channels rounded is worse than stock there."""
    name, attend = "EleutherAI/pythia-14m", tap.Attend
    no_offset = {"ignores_a_common_shift": False}
    monkeypatch.setattr(tap, "Attend", lambda *args, **named: attend(*args, **named | no_offset))
    succeed("calibrate", name, "--recipe=precise", "-o", tmp_path / "p")
    profile, model = kvq.load_profile(tmp_path / "p"), load_model(name)
    assert profile.steps(5) == ["smoothing", "rotation", "feedback"]
    taps = {"stock": Fp8Attention(None, Reading(fp8_query=True))}
    taps |= {size: Fp8Attention(profile, Reading(False, size)) for size in (0, DEFAULT_TOKENS)}
    tokens = model.tokenizer(VERIFICATION_TEXT.read_text()).input_ids[:1024]
    with torch.inference_mode():
        _, stock, without, with_window = score(model, tokens, taps, None)[0].mean(1).tolist()
    assert with_window < without < stock / 20
