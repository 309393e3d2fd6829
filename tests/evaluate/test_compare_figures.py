"""`kvq compare`'s arithmetic, and how its KL follows the true one."""

import math
from collections import defaultdict
from statistics import fmean

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from kvq_plugin.evaluate.compare.divergence import kl_divergence
from kvq_plugin.evaluate.compare.figures import compare
from kvq_plugin.evaluate.compare.recording import Case, Position, Recording, Workload
from support import damaged_servers


def position(**shares):
    log_probs = [(token, math.log(share)) for token, share in shares.items()]
    return Position(token=max(shares, key=shares.get), log_probs=log_probs)


def recorded(replies, codes=None, rates=()):
    cases = [Case(prompt=[1], new_tokens=4, code=code) for code in codes or [None] * len(replies)]
    workload = Workload(cases=cases, length=1, new_tokens=4, concurrency=1, rounds=0)
    fields = {"url": "", "model": "", "setup": None, "output_rates": rates}
    return Recording(workload=workload, replies=replies, **fields)


def listed(logits):
    values, ids = logits.log_softmax(-1).topk(20)
    entries = list(zip(map(str, ids.tolist()), values.tolist(), strict=True))
    return Position(token=entries[0][0], log_probs=entries)


A, ALSO_A, B = position(a=0.8, b=0.2), position(a=0.6, b=0.4), position(b=0.8, a=0.2)
KL_OF_B = 0.6 * math.log(4)


def test_tokens_that_one_side_lists_join_the_rest_where_its_last_allows():
    found = kl_divergence(position(a=0.5, b=0.25, c=0.1), position(a=0.25, b=0.25, d=0.2))
    assert found == pytest.approx(0.5 * math.log(2) + 0.25 * math.log(0.5))
    assert kl_divergence(position(a=1), position(a=1)) == 0


def test_a_missing_token_has_at_most_the_other_lists_last():
    found = kl_divergence(position(a=0.9, b=0.01), position(c=0.5, b=0.01))
    assert found == pytest.approx(
        0.9 * math.log(0.9 / 0.01) + 0.01 * math.log(0.01 / 0.5) + 0.08 * math.log(0.08 / 0.48)
    )


def test_garbage_without_a_spelling_leaves_no_room_for_a_word():
    found = kl_divergence(position(a=1), position(**{"": 0.9}))
    assert found == pytest.approx(math.log(10), rel=1e-4)


def test_a_flat_candidate_reads_its_whole_kl():
    sure, flat = torch.zeros(2, 2**16, dtype=torch.float64)
    sure[:20], flat[-20:] = 20 - torch.arange(20), 1e-6
    sure[0] = 40
    assert kl_divergence(listed(sure), listed(flat)) == pytest.approx(math.log(2**16), rel=1e-4)


@given(st.integers(0, 2**16), st.floats(0.5, 4), st.floats(0, 2))
def test_overlapping_lists_never_overstate_the_kl(seed, steepness, noise):
    generator = torch.Generator().manual_seed(seed)
    exact, error = torch.randn(2, 39, generator=generator, dtype=torch.float64)
    p, q = (steepness * exact).log_softmax(-1), (steepness * exact + noise * error).log_softmax(-1)
    assert kl_divergence(listed(p), listed(q)) <= (p.exp() * (p - q)).sum() + 1e-5


def test_only_tokens_after_the_same_text_count():
    baseline = recorded([[A] * 4] * 3, rates=[9, 11])
    found = compare(baseline, recorded([[ALSO_A, A, B, A], [A] * 4, None]))
    assert (found.tokens, found.agreement.value) == (5, 0.8)
    # The KL at which the first reply parted also stands for the token after it.
    assert found.kl.value == pytest.approx(2 * KL_OF_B / 6)
    # The two prompts lie 0.6 disagreements above and below their share.
    assert found.agreement.noise == pytest.approx(2 * math.sqrt(2 * 2 * 0.6**2) / 5)
    assert found.baseline.output_tokens_per_second.model_dump() == {"value": 10, "noise": 2}
    assert (found.candidate.replies, found.candidate.is_complete) == (2, False)


def test_a_reply_that_parts_at_its_first_token_weighs_as_much_as_any():
    found = compare(recorded([[A] * 4] * 2), recorded([[B, A, A, A], [A] * 4]))
    assert (found.kl.value, found.verdict) == (pytest.approx(KL_OF_B / 2), "bad")


@pytest.mark.parametrize(("share", "kl"), [(0.4, 0), (0.9, KL_OF_B / 3)])
def test_replies_may_have_parted_at_an_unsure_piece_of_a_character(share, kl):
    piece = position(**{"": share})
    found = compare(recorded([[A, A, piece, A]]), recorded([[A, A, piece, B]]))
    assert found.kl.value == pytest.approx(kl)


def test_a_code_counts_only_if_it_is_copied_whole():
    right, wrong = ([position(**{token: 1}) for token in (":", " 1", end)] for end in "23")
    codes = [None, *["12"] * 4]
    found = compare(recorded([right] * 5, codes), recorded([right] * 4 + [wrong], codes))
    assert found.baseline.recall.model_dump() == {"value": 1, "noise": 0.75}
    assert found.candidate.recall.value == 0.75
    assert (found.kl.value, found.verdict) == (0, "bad")


@pytest.fixture(scope="module")
def simulated():
    """A random model, with as wide a vocabulary as a real one and about as sure of its tokens."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(num_hidden_layers=2, initializer_range=0.15, **sizes)
    model = transformers.LlamaForCausalLM(config)
    model.lm_head.weight.data *= 6
    cases = [Case(prompt=one, new_tokens=8) for one in torch.randint(32000, (36, 16)).tolist()]
    return damaged_servers.simulate(model, cases), cases


def test_the_kl_rises_with_the_true_one_and_is_half_of_it_or_more_up_to_a_nat(simulated):
    results, _ = simulated
    baseline, by_kind = recorded([reply for reply, _ in results["none", 0]]), defaultdict(list)
    for (kind, level), damaged in results.items():
        replies, true_kls = zip(*damaged, strict=True)
        true_kl, kl = fmean(true_kls), compare(baseline, recorded(replies)).kl.value
        assert min(true_kl, 1) / 2 <= kl <= 2 * true_kl, (kind, level)
        by_kind[kind].append((true_kl, kl))
    for kind, pairs in by_kind.items():
        assert sorted(pairs) == sorted(pairs, key=lambda pair: pair[1]), kind


def test_the_command_finds_a_few_replies_of_garbage(simulated):
    results, cases = simulated
    chosen = {one: results[one] for one in [("none", 0), ("garbage, share of the prompts", 0.04)]}
    equal, garbage = (found for *_, found in damaged_servers.measure(chosen, cases))
    assert (equal["kl"]["value"], equal["verdict"], garbage["verdict"]) == (0, "close", "bad")
