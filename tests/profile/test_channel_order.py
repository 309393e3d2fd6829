import pytest

from kvq_plugin.shaping.channel_order import EngineChannels, channel_order


def order_of(engine, fitted, model_type="llama"):
    found = channel_order(engine, 6, fitted_pairs=fitted, has_rope=True, model_type=model_type)
    return found.order if found.order is None else found.order.tolist()


@pytest.mark.parametrize(
    ("engine", "fitted", "model_type", "order"),
    [
        (EngineChannels("halves"), "halves", "llama", None),
        (EngineChannels(origin="transformers"), "adjacent", "llama4", None),
        (EngineChannels("halves", "converted"), "adjacent", "llama4", [0, 2, 4, 1, 3, 5]),
        (EngineChannels("adjacent", "converted"), "halves", "mistral", [0, 3, 1, 4, 2, 5]),
        # Profiles before version 3 do not state their pairs.
        (EngineChannels("halves", "converted"), None, "llama4_text", [0, 2, 4, 1, 3, 5]),
        (EngineChannels("adjacent"), None, "cohere", None),
    ],
)
def test_a_known_order(engine, fitted, model_type, order):
    assert order_of(engine, fitted, model_type) == order


@pytest.mark.parametrize("engine", [EngineChannels("adjacent"), EngineChannels("halves", "custom")])
def test_an_unknown_order_is_refused(engine):
    with pytest.raises(ValueError, match="--model-impl transformers"):
        order_of(engine, "halves")
