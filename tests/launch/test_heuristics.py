"""Each launch covers its work and fits the card. None of this needs a GPU."""

import ctypes

from hypothesis import example, given
from hypothesis import strategies as st


def sizes(largest):
    """Spread over the orders of magnitude."""
    return st.integers(0, largest.bit_length()).flatmap(
        lambda bits: st.integers(max(2**bits // 2, 1), min(2**bits, largest))
    )


def quotient(function, n, divisor):
    function.restype = ctypes.c_uint64
    return function(ctypes.c_uint64(n), ctypes.c_uint64(divisor))


@given(sizes(2**31 - 1), sizes(2**31 - 1))
@example(1, 2**31 - 1)
@example(2**30 + 1, 2**31 - 1)
def test_fast_division_is_exact_on_both_sides_of_a_multiple(heuristics, divisor, n):
    multiple = n // divisor * divisor
    for one in (0, n, multiple, max(multiple - 1, 0)):
        assert quotient(heuristics.divide_32, one, divisor) == one // divisor
        assert quotient(heuristics.divide_64, one, divisor) == one // divisor


@given(sizes(2**20), sizes(2**23))
def test_fast_division_holds_for_slots_past_32_bits(heuristics, divisor, page):
    for slot in (page * divisor - 1, page * divisor):
        assert quotient(heuristics.divide_64, slot, divisor) == slot // divisor


@given(sizes(2**31 - 1), sizes(512), sizes(256))
def test_a_write_has_a_thread_for_each_pack(plan, tokens, heads, packs):
    found = plan("write", tokens, heads, 8 * packs)
    assert found.block[0] == packs
    assert found.grid[0] // 2 * found.block[1] >= heads
    assert found.grid[1] * found.grid[2] * found.block[2] >= tokens


@given(sizes(2**24), sizes(64), sizes(16), st.sampled_from([32, 64, 80, 128, 256]), st.booleans())
def test_shaping_covers_q_k_and_v_in_whole_tiles(plan, tokens, heads, group, size, rounds_query):
    found = plan("shape", tokens, heads, group, size, rounds_query, 200_000)
    is_decode, rows, query_blocks, key_blocks, values, *_ = found.rest
    assert rows == 16 if is_decode else rows % 16 == 0
    assert 0 <= query_blocks * rows - tokens * group < rows
    assert 0 <= key_blocks * rows - tokens < rows
    assert 0 <= (found.grid[1] - query_blocks - key_blocks) * values - tokens < values


@given(st.sampled_from([64, 128, 256]), st.booleans())
def test_one_token_takes_the_decode_shaper_and_a_long_prompt_does_not(plan, size, rounds_query):
    plans = [plan("shape", tokens, 8, 4, size, rounds_query, 90_000) for tokens in (1, 8192)]
    assert [one.rest[0] for one in plans] == [1, 0]


@given(sizes(2**32), st.booleans())
def test_blocks_wait_for_each_other_only_where_all_can_run(plan, card, packs, is_partitioned):
    found = plan("dynamic", packs, is_partitioned)
    assert found.grid[0] * found.rest[0] >= packs
    if found.residency == "cluster":
        assert card.has_clusters
    if found.residency == "grid":
        assert card.has_cooperative_launch
        assert found.grid[0] <= card.multiprocessors
    assert found.residency == "block" or not is_partitioned


@given(sizes(2**30), sizes(2**20))
def test_a_token_has_whole_warps_or_a_power_of_two_of_lanes(plan, rows, packs):
    found = plan("token", rows, packs)
    assert found.grid[0] * found.block[1] >= rows
    assert found.block[0] % 32 == 0 or 32 % found.block[0] == 0


@given(sizes(2**30), sizes(2**20))
def test_the_partial_maxima_of_channels_fit_their_scratch(plan, rows, packs):
    splits, scratch_bytes, *_ = plan("channel", rows, packs).rest
    assert splits <= 1 or splits * packs * 16 <= scratch_bytes


@given(sizes(10**5), sizes(128), sizes(512), st.sampled_from([8, 80, 256]), sizes(2**30))
def test_attention_is_one_wave_with_a_bounded_workspace(
    plan, card, batch, heads, rows, size, length
):
    attend, combine = (plan("attention", batch, heads, rows, size, length, one) for one in (0, 1))
    sequences, workspace_bytes, starts_early, uses_wgmma, block_rows, *_ = attend.rest
    columns, ranges, _ = attend.grid
    assert columns == combine.grid[0] == heads * -(-rows // block_rows)
    if batch * heads > 4:
        assert block_rows == min(rows, 64 if size <= 128 else 32)
    assert uses_wgmma == (card.has_wgmma and size <= 256)
    assert ranges == 1 or columns * ranges <= 4 * card.multiprocessors
    assert 1 <= sequences <= batch
    assert sequences * (length // 32 + 2) < 2**31
    assert workspace_bytes <= columns * ranges * 70_000
    assert starts_early == card.has_clusters
