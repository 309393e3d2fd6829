import pytest

from kvq_plugin.runtime.model_names import is_same_model


@pytest.mark.parametrize(
    ("served", "is_same"),
    [
        ("eleutherai/Pythia-14m", True),
        ("/models/pythia-14m/", True),
        ("/cache/models--EleutherAI--pythia-14m/snapshots/0abc", True),
        ("EleutherAI/pythia-14m-ft", False),
        ("/models/pythia-14m/checkpoint-500", False),
        ("someone/pythia-14m", False),
        ("/models/pythia", False),
    ],
)
def test_names_are_compared_whole(served, is_same):
    assert is_same_model("EleutherAI/pythia-14m", served) == is_same
    assert is_same_model(served, "EleutherAI/pythia-14m") == is_same
