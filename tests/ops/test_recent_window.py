"""Each step is checked against attention in which exactly the expected tokens are unrounded. One
token too few is an error of about 1%, and a stale one far more."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kvq_plugin.ops.attention.window import RecentWindow, WindowShape
from kvq_plugin.runtime.attention.leases import Leases
from support.attention import plant_offset_channels, random_batch
from support.serving import Layer
from support.tensors import FLOATS, GPU_FORMATS, assert_same_bytes, spiky


@pytest.mark.sanitizer
@pytest.mark.parametrize("fp8", GPU_FORMATS)
@pytest.mark.parametrize(("size", "window"), [(32, 1), (72, 8), (128, 32), (256, 75)])
def test_the_last_tokens_are_read_unrounded(device, size, window, fp8):
    layer = Layer(device, window=window, size=size, fp8=fp8)
    layer.start("a", 0)
    layer.start("b", 1)
    assert layer.step(a=150, b=3) == {"a": window, "b": min(3, window)}
    for length in (4, 5, 6):
        assert layer.step(a=1, b=1) == {"a": window, "b": min(length, window)}


def test_the_check_notices_one_token_that_was_rounded(device):
    layer = Layer(device)
    layer.start("a")
    layer.step(a=5)
    layer.requests["a"].written.remove(4)
    with pytest.raises(AssertionError, match="up to"):
        layer.step(a=1)


@pytest.mark.parametrize("name", ["same", "other"])
def test_a_reused_row_holds_nothing_even_at_the_same_positions_and_slots(device, name):
    """As after a prefix hit, a preemption, or a load by a connector."""
    layer = Layer(device, rows=1)
    layer.start("same")
    layer.step(same=21)
    layer.finish("same")
    layer.start(name, cached=21)
    assert [layer.step(**{name: 1})[name] for _ in range(3)] == [1, 2, 3]


def test_pages_loaded_in_the_middle_of_a_request_end_its_window(device):
    layer = Layer(device)
    layer.start("a")
    layer.step(a=20)
    layer.load("a", 3)
    assert layer.step(a=2) == {"a": 2}


def test_rejected_draft_tokens_and_what_they_overwrote_are_not_read(device):
    layer = Layer(device)
    layer.start("a")
    layer.step(a=20)
    layer.step(a=5)
    layer.rewind("a", 4)
    assert layer.step(a=1) == {"a": 5}
    layer.rewind("a", 12)
    assert layer.step(a=1) == {"a": 1}


@pytest.mark.parametrize("padding_slot", [-1, 0], ids=["vLLM", "SGLang"])
def test_a_skipped_write_empties_the_window(device, padding_slot):
    """The step may have put other tokens where the window has rejected drafts."""
    layer = Layer(device, padding_slot=padding_slot)
    layer.start("a")
    layer.step(a=20)
    layer.step(a=5)
    layer.rewind("a", 4)
    assert layer.step(a=4, is_dummy=True) == {"a": 0}
    assert layer.step(a=1) == {"a": 1}


def test_a_padded_sequence_holds_no_lease_of_a_larger_batch():
    leases = Leases(3, 3, torch.device("cpu"))
    leases.assign(["a", "b", "c"])
    leases.release("a")
    leases.assign(["c"])
    assert leases.table[:, 0].tolist() == [2, -1, -1]


@pytest.mark.sanitizer
@pytest.mark.parametrize("fp8", GPU_FORMATS)
@pytest.mark.parametrize("feedback", [None, [1, 0]], ids=str)
def test_offset_channels_stay_rounded_beside_the_cache_unless_they_have_feedback(
    device, fp8, feedback
):
    offset = torch.zeros(2, 32, device=device)
    offset[:, :5] = torch.tensor([214, -100, 21, 9, 1000])
    by_head = feedback and torch.tensor(feedback, dtype=torch.int32, device=device)
    layer = Layer(device, capacity=30, fp8=fp8, key_offset=offset, has_feedback=by_head, scale=0.05)
    layer.start("a", 0)
    layer.start("b", 1, cached=40)
    for counts in ({"a": 3, "b": 1}, {"a": 10, "b": 35}, {"a": 4, "b": 12}, {"a": 1, "b": 1}):
        layer.step(**counts)


def test_a_step_that_kvq_does_not_see_can_rewrite_a_position(device):
    layer = Layer(device)
    layer.start("a")
    layer.step(a=20)
    layer.rewind("a", 4)
    layer.load("a", 1)
    layer.attention.clear_window()
    assert layer.step(a=1) == {"a": 1}


def test_a_sequence_that_is_no_request_gets_no_row():
    leases = Leases(2, 3, torch.device("cpu"))
    leases.assign([None, "a", None])
    assert leases.table[:, 0].tolist() == [-1, 0, -1]


def test_the_rows_of_ended_requests_are_taken_back_when_the_batch_changes():
    leases = Leases(1, 2, torch.device("cpu"))
    leases.assign(["a", "b"], has_ended=lambda _: False)
    leases.assign(["b"], has_ended=lambda _: False)
    assert leases.table[0].tolist() == [-1, 0]
    leases.assign(["b", "c"], has_ended="a".__eq__)
    assert leases.table.tolist() == [[0, 2], [-1, 0]]


def test_with_too_few_rows_a_request_reads_the_cache_until_one_is_free(device):
    layer = Layer(device, rows=1)
    layer.start("a", 0)
    layer.start("b", 1)
    assert layer.step(a=10, b=20) == {"a": 8, "b": 0}
    assert layer.step(a=1, b=1) == {"a": 8, "b": 0}
    layer.finish("a")
    assert layer.step(b=1) == {"b": 1}
    assert (layer.leases.request_steps, layer.leases.steps_with_window) == (5, 3)


EVENTS = st.one_of(
    st.tuples(
        st.just("step"), st.dictionaries(st.sampled_from("abc"), st.integers(1, 12), min_size=1)
    ),
    st.tuples(
        st.sampled_from(["start", "load", "rewind"]), st.sampled_from("abc"), st.integers(0, 12)
    ),
)


@settings(max_examples=30)
@given(st.lists(EVENTS, min_size=8, max_size=25), st.sampled_from([None, 5, 20]))
def test_no_history_makes_a_stale_entry_readable(device, events, sliding_window):
    torch.manual_seed(0)
    layer = Layer(device, rows=2, sliding_window=sliding_window)
    for place, name in enumerate("abc"):
        layer.start(name, place)
    for kind, *details in events:
        if kind == "step":
            layer.step(**details[0])
            continue
        name, tokens = details
        if kind == "start":
            layer.start(name, "abc".index(name), cached=tokens)
        elif kind == "load":
            layer.load(name, tokens)
        else:
            layer.rewind(name, min(tokens, layer.requests[name].rows.shape[1]))
        layer.step(**{name: 1})


@pytest.mark.gpu
@pytest.mark.sanitizer
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("heads", "size"), [(1, 8), (3, 80), (20, 256), (3, 512)])
@pytest.mark.parametrize("fp8", GPU_FORMATS)
def test_the_write_equals_its_reference(dtype, heads, size, fp8):
    rows = spiky((2, 50, heads, size), dtype)
    cache = random_batch([9, 0, 300, 2, 3], heads=heads, size=size, fp8=fp8, per_head=True)
    plant_offset_channels(cache)
    numbers = ([0, 1, 1, 45, 47, 50], [9, 0, 300, 2, 3], [[2, 7], [-1, 0], [0, 8], [-1, 0], [1, 9]])
    results = []
    for device in ("cpu", "cuda"):
        starts, lengths, leases = (
            torch.tensor(one, dtype=torch.int32, device=device) for one in numbers
        )
        window = RecentWindow.stack(1, 3, 32, WindowShape(cache.cache.format, heads, size), device)[
            0
        ]
        outputs = (window.ring.zero_(), window.contents, torch.zeros_like(leases), lengths * 0)
        on = cache.to(device)
        has_feedback = torch.arange(heads, device=device).int() % 2
        torch.ops.kvq.write_recent(
            *rows.to(device), *on.cache.arguments(), *outputs[:2], None, outputs[2], leases,
            on.table, lengths, starts, 44, torch.arange(50, device=device), -1, has_feedback,
            outputs[3],
        )  # fmt: skip
        results.append(outputs)
    assert results[0][2].tolist() == [[2, 8], [-1, 0], [0, 268], [-1, 0], [1, 0]]
    assert results[0][3].tolist() == [1, 0, 268, 1, 1]
    for expected, actual in zip(*results, strict=True):
        assert_same_bytes(actual, expected)
