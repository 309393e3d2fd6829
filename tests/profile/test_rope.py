import pytest

from kvq_plugin.profile.rope import describe_rope, require_same_rope

YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 8192}
PLAIN = {"rope_theta": 5e5}
PHI = {
    "model_type": "phi3",
    "rope_theta": 1e4,
    "original_max_position_embeddings": 4096,
    "rope_scaling": {"type": "longrope", "short_factor": [1.0] * 32, "long_factor": [2.0] * 32},
}


def by_layer_type(full, sliding=PLAIN):
    return {"rope_parameters": {"full_attention": full, "sliding_attention": sliding}}


def compare(fitted, served, model_type="olmo3"):
    require_same_rope(describe_rope(fitted, 4096), 4096, {"model_type": model_type, **served}, 4096)


def test_the_text_that_released_profiles_hold_is_unchanged():
    assert describe_rope(PHI, 4096) == (
        "in_use=short, long_factor=9d675efa, original_length=4096, rope_theta=10000, "
        "rope_type=longrope, short_factor=10c5b477"
    )
    assert describe_rope(by_layer_type(YARN | PLAIN), 4096) == (
        "full_attention: factor=8, original_length=8192, rope_theta=500000, rope_type=yarn; "
        "sliding_attention: rope_theta=500000"
    )


@pytest.mark.parametrize(
    ("nested", "flat", "model_type"),
    [
        (by_layer_type(PLAIN), PLAIN, "llama"),
        (by_layer_type(YARN | PLAIN), {"rope_scaling": YARN, **PLAIN}, "olmo3"),
    ],
)
def test_one_rope_matches_in_either_spelling(nested, flat, model_type):
    compare(nested, flat, model_type)
    compare(flat, nested, model_type)


@pytest.mark.parametrize(
    ("fitted", "served", "model_type"),
    [
        (by_layer_type(YARN | PLAIN), {"rope_scaling": YARN, **PLAIN}, "llama"),
        (by_layer_type(YARN | PLAIN), PLAIN, "olmo3"),
        (by_layer_type(PLAIN, {"rope_theta": 1e4}), PLAIN, "olmo3"),
        (by_layer_type(YARN | PLAIN, YARN | PLAIN), {"rope_scaling": YARN, **PLAIN}, "olmo3"),
    ],
)
def test_another_rope_in_any_layer_is_refused(fitted, served, model_type):
    with pytest.raises(ValueError, match="fitted for another RoPE"):
        compare(fitted, served, model_type)


@pytest.mark.parametrize(("fitted", "served"), [(131072, 4096), (4096, 131072)])
def test_longropes_other_factors_are_refused_with_both_remedies(fitted, served):
    with pytest.raises(ValueError, match="LongRoPE") as refusal:
        require_same_rope(describe_rope(PHI, fitted), fitted, PHI, served)
    message = str(refusal.value)
    assert f"serve with --max-model-len {fitted} (in SGLang, --context-length {fitted})" in message
    assert f"`kvq calibrate --max-model-len {served}`" in message


def test_longrope_matches_at_any_length_with_the_same_factors():
    require_same_rope(describe_rope(PHI, 131072), 131072, PHI, 4097)
    with pytest.raises(ValueError, match="another RoPE"):
        require_same_rope(describe_rope(PHI, 131072), 131072, PHI | PLAIN, 4096)
