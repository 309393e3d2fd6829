"""Every decision about a layer, from facts alone."""

from dataclasses import replace

import pytest

from kvq_plugin.formats.fp8 import E4M3, E4M3FNUZ, E5M2
from kvq_plugin.formats.kvq4 import KVQ4
from kvq_plugin.runtime import obstacles
from kvq_plugin.runtime.facts import BackendFacts, LayerFacts, WorkerFacts
from kvq_plugin.runtime.plan import Refusal, plan, plan_draft
from kvq_plugin.runtime.sharding import HeadShard
from kvq_plugin.shaping.channel_order import EngineChannels
from support.models import make_kvq4_profile, make_profile, make_shaped_profile

SCALES, SHAPED, FOR_KVQ4 = make_profile(), make_shaped_profile(), make_kvq4_profile()
WORKER = WorkerFacts(config={"rope_theta": 1e4}, max_model_len=1024, has_quantized_cache=True)
BACKEND = BackendFacts(names=("a",), scaling_backends=("a", "b"), reads_per_head_scales=True)
LAYER = LayerFacts(
    name="first",
    index=0,
    heads=HeadShard(0, 2, 2),
    head_size=64,
    backend=BACKEND,
    format=E4M3,
    channels=EngineChannels("halves"),
)


def backend(**facts):
    return {"backend": replace(BACKEND, **facts)}


def planned(profile, **facts):
    plans = plan(WORKER, [replace(LAYER, **facts)], profile)
    return plans if isinstance(plans, Refusal) else plans["first"]


def test_a_rank_gets_its_own_heads_scales_and_shaping():
    heads = HeadShard(1, 1, 2)
    assert planned(SCALES, heads=heads).scales.k_scale.tolist() == [0.140625]
    found = planned(SHAPED, heads=heads)
    assert found.shaping.mixing.equal(SHAPED.shaping[0].mixing[1:])
    assert found.scales.k_scale == SHAPED.shaping[0].key_scale
    assert (found.left_to_engine, len(found.transforms), found.notes) == (None, 4, ())


def test_a_shared_cache_has_scales_that_all_its_readers_can_use():
    reader = replace(
        LAYER, name="r", index=2, shares_with="first", **backend(reads_per_head_scales=False)
    )
    plans = plan(WORKER, [LAYER, reader], SCALES).values()
    assert [one.scales.k_scale.tolist() for one in plans] == [[0.140625]] * 2
    assert [float(one.scales.q_scale) for one in plans] == [2, 4]
    assert "cannot shape first: several layers" in plan(WORKER, [LAYER, reader], SHAPED).cause


def test_a_fnuz_cache_has_doubled_scales():
    assert planned(SCALES, format=E4M3FNUZ).scales.k_scale[0] == 0.25


@pytest.mark.parametrize(
    ("facts", "reason"),
    [
        ({"shares_with": "other"}, "it reads another layer's cache"),
        ({"write_unsupported_reason": "no kernels"}, "no kernels"),
        ({"model_writes_cache": True}, "in a fused kernel of its own"),
        (backend(own_writers=("a",)), "a writes the cache without calling kvq"),
    ],
)
def test_a_write_that_is_left_to_the_engine_has_a_reason(facts, reason):
    assert planned(None, **facts).left_to_engine.endswith(reason)


def test_a_backends_own_write_is_noted_and_may_be_shaped():
    found = planned(SHAPED, **backend(names=("a", "b"), own_writers=("b",)))
    assert found.shaping
    assert (found.left_to_engine, found.notes) == (
        None,
        ("b writes the cache without calling kvq",),
    )


@pytest.mark.parametrize(
    ("facts", "cause"),
    [
        ({"is_mla": True}, "an MLA cache"),
        ({"has_block_scales": True}, "block scales"),
        (backend(names=("a", "c")), "the c backend is not known to undo K and V scales"),
        (backend(ignores_scales_at_this_head_size=True), "ignores scales for heads of 64"),
        (backend(splits_context=True, scales_split_context=False), "context parallelism"),
        ({"model_writes_cache": True}, "the model writes this cache itself"),
        ({"has_certain_index": False}, "one layer number"),
        ({"index": 7}, "no scales for layer 7"),
        ({"heads": HeadShard(0, 4, 4)}, "for 2 heads, not 4"),
        ({"index": None}, "no layer takes this profile"),
        ({"format": None}, "no layer takes this profile"),
    ],
)
def test_what_refuses_any_profile(facts, cause):
    assert cause in planned(SCALES, **facts).cause
    assert cause in planned(SHAPED, **facts).cause
    assert planned(None, **facts).scales is None


@pytest.mark.parametrize(
    ("facts", "cause"),
    [
        ({"has_several_modules": True}, "several layers attend"),
        ({"write_unsupported_reason": "no kernels"}, "kvq does not write its cache (no kernels)"),
        ({"format": E5M2}, "its cache is float8_e5m2"),
        ({"has_sinks_or_softcap": True}, "sinks or capped logits"),
        (backend(splits_context=True), "context parallelism"),
        ({"fusing_pass": "fuse"}, "the fuse pass"),
        ({"custom_attention": "Own"}, "Own attends in a way of its own"),
        ({"model_rounds_query": True}, "rounds Q itself"),
        ({"channels": EngineChannels("adjacent")}, "an order that kvq does not know"),
        ({"head_size": 32}, "fitted for 2 heads of 64, not 2 of 32"),
    ],
)
def test_what_refuses_only_a_shaping(facts, cause):
    assert cause in planned(SHAPED, **facts).cause
    assert planned(SCALES, **facts).scales


@pytest.mark.parametrize(
    ("facts", "cause"),
    [
        ({"max_model_len": 1025}, "up to 1,024 tokens"),
        ({"config": {"rope_theta": 5}}, "another RoPE"),
    ],
)
def test_a_shaping_holds_only_for_its_context(facts, cause):
    assert cause in plan(replace(WORKER, **facts), [LAYER], SHAPED).cause
    assert plan(replace(WORKER, **facts), [LAYER], SCALES)["first"].scales


def test_a_pipeline_stage_may_have_no_attention():
    assert plan(replace(WORKER, stage=[5]), [], SCALES) == {}
    assert "no layer takes" in plan(replace(WORKER, stage=[2]), [], SCALES).cause


@pytest.mark.parametrize(
    ("writes_cache", "options", "has_offset", "cause"),
    [
        (True, [], True, None),
        (True, ["sinks"], False, None),
        (True, ["sinks"], True, "the model attends with sinks"),
        (True, ["sinks", "q_rope"], False, "the model attends with q_rope"),
        (False, [], False, "the model writes its cache itself"),
    ],
)
def test_what_only_a_call_shows(writes_cache, options, has_offset, cause):
    call = {"writes_cache": writes_cache, "options": options, "has_offset": has_offset}
    assert obstacles.to_shaping_a_call(**call) == cause


def test_a_draft_may_read_the_served_cache_only_without_a_profile():
    assert "speculative" in obstacles.to_drafting(reads_served_cache=True, has_profile_scales=True)
    assert not obstacles.to_drafting(reads_served_cache=True, has_profile_scales=False)
    assert not obstacles.to_drafting(reads_served_cache=False, has_profile_scales=True)


def attention(mode, profile=None, worker=WORKER, **facts):
    plans = plan(replace(worker, attention=mode), [replace(LAYER, **facts)], profile)
    return plans if isinstance(plans, Refusal) else plans["first"]


@pytest.mark.parametrize(
    "facts",
    [
        {},
        {"format": E5M2},
        {"head_size": 80, "group": 16, "has_sinks_or_softcap": True},
        {"head_size": 512, "sees_images": True},
        {"value_head_size": 32, "local_chunk": 64},
        {"shares_with": "other"},
    ],
)
def test_kvq_attends_unless_told_not_to(facts):
    reasons = [
        attention(mode, **facts).attention_fallback_reason for mode in ("auto", "kvq", "stock")
    ]
    assert reasons == [None, None, "KVQ_ATTENTION is stock"]


@pytest.mark.parametrize(
    ("facts", "reason"),
    [
        ({"write_unsupported_reason": "no kernels"}, "no kernels"),
        ({"is_mla": True}, "its latent has 64 channels"),
        ({"is_mla": True, "head_size": 640, "value_head_size": 512}, "rotary part has 128"),
        ({"is_mla": True, "custom_attention": "sparse MLA"}, "sparse MLA stays with the engine"),
        ({"attention_unsupported_reason": "another backend"}, "another backend"),
        (backend(splits_context=True), "context parallelism"),
        ({"fusing_pass": "fuse"}, "the fuse pass"),
        ({"custom_attention": "Own"}, "Own attends in a way of its own"),
        ({"model_rounds_query": True}, "rounds Q itself"),
        ({"extra_mask": "ALiBi"}, "it attends with ALiBi"),
        ({"head_size": 576}, "its head size, 576"),
        ({"head_size": 100}, "its head size, 100"),
        ({"value_head_size": 36}, "its head size, 36"),
    ],
)
def test_what_auto_leaves_to_the_engine_kvq_mode_refuses(facts, reason):
    assert reason in attention("auto", **facts).attention_fallback_reason
    refusal = attention("kvq", **facts)
    assert reason in refusal.cause
    assert refusal.cause.endswith("set KVQ_ATTENTION=auto")
    assert not refusal.is_about_profile


@pytest.mark.parametrize(
    "facts", [{"index": None}, {"format": None, "write_unsupported_reason": "bf16"}]
)
def test_kvq_mode_lets_a_draft_and_a_16_bit_layer_be(facts):
    assert attention("kvq", **facts).attention_fallback_reason


def test_kvq_attends_with_any_number_of_query_rows():
    worker = replace(WORKER, decode_tokens=17)
    assert attention("auto", worker=worker, group=16).attention_fallback_reason is None


def test_a_cache_that_the_engine_refuses_starts_only_under_kvqs_attention():
    assert attention("auto", stock_refusal="needs SM89").attention_fallback_reason is None
    cause = attention("stock", stock_refusal="needs SM89").cause
    assert cause.endswith("KVQ_ATTENTION is stock. Nor can the engine: needs SM89")


def test_kvq_writes_for_a_backend_with_a_write_of_its_own_only_where_it_attends():
    own = backend(own_writers=("a",))
    assert attention("auto", **own).left_to_engine is None
    assert "without calling kvq" in attention("stock", **own).left_to_engine


@pytest.mark.parametrize(
    ("facts", "cause"),
    [
        ({}, None),
        ({"is_mla": True, "head_size": 576}, None),
        ({"attention_unsupported_reason": "a setting that the user can change"}, None),
        (
            {"head_size": 512},
            "kvq4 holds heads whose size is a multiple of 8, from 64 to 256, not 512",
        ),
        ({"value_head_size": 32}, "its K and V have heads of different sizes"),
        ({"shares_with": "other"}, "several layers attend to its cache"),
        ({"extra_mask": "ALiBi"}, "it attends with ALiBi"),
    ],
)
def test_only_what_the_model_is_gives_a_layer_fp8_in_place_of_kvq4(facts, cause):
    layer = replace(LAYER, format=KVQ4, **facts)
    assert obstacles.fp8_reason(layer, [layer]) == cause


def test_a_fit_for_k_alone_is_noted_under_the_stock_attention():
    profile = replace(SHAPED, recipe=SHAPED.recipe.model_copy(update={"attention": "kvq"}))
    assert attention("auto", profile).notes == attention("stock", SHAPED).notes == ()
    assert "calibrate without --attention kvq" in attention("stock", profile).notes[0]


def test_a_latents_scale_is_used_only_where_the_backend_reads_one():
    latent = replace(make_profile(heads=1), latent_layers=frozenset({0}))
    mla = {"is_mla": True, "heads": HeadShard(0, 1, 1)}
    reading = backend(names=("c",), reads_latent_scale=True)
    assert planned(latent, **mla, **reading).scales.k_scale == 0.125
    assert "a reads no scale for MLA's latent" in planned(latent, **mla).cause
    assert "calibrate this model" in planned(SCALES, **mla, **reading).cause
    assert "is for an MLA latent" in planned(latent).cause


def test_auto_keeps_scales_alone_where_a_named_profile_is_refused():
    layer = replace(LAYER, format=E5M2)
    assert "its cache is float8_e5m2" in plan(WORKER, [layer], SHAPED).cause
    found = plan(replace(WORKER, has_own_profile=True), [layer], SHAPED)["first"]
    assert (found.shaping, found.transforms) == (None, ())
    assert found.scales.k_scale.equal(plan(WORKER, [layer], SCALES)["first"].scales.k_scale)
    assert found.notes[0].startswith("scales alone, because its cache is float8_e5m2")


def test_an_engine_accepts_its_own_order_of_channels_only_from_its_own_fit():
    layer = replace(LAYER, channels=EngineChannels("halves", "custom"))
    recipe = SHAPED.recipe.model_copy(update={"engine": "A", "rope_pairs": "halves"})
    plans = [
        plan(replace(WORKER, engine=one), [layer], replace(SHAPED, recipe=recipe)) for one in "AB"
    ]
    assert plans[0]["first"].shaping.mixing.equal(SHAPED.shaping[0].mixing)
    assert "in a way that kvq does not know" in plans[1].cause


def test_a_drafts_layers_take_its_profile_in_order_and_keep_the_engines_attention():
    layers = [replace(LAYER, name=f"layers.{32 + at}", index=None) for at in range(3)]
    worker = replace(WORKER, attention="kvq")
    plans = list(plan_draft(worker, layers, SHAPED).values())
    assert plans[1].shaping.mixing.equal(SHAPED.shaping[1].mixing)
    assert plans[2].scales.k_scale.equal(SHAPED.layers[2].k_scale)
    assert all("draft model's" in one.attention_fallback_reason for one in plans)
    unscaled = [replace(layer, has_block_scales=True) for layer in layers]
    assert plan_draft(worker, unscaled, SHAPED).cause.endswith("unset KVQ_DRAFT_PROFILE")


def test_kvq4_is_served_even_with_many_query_rows():
    worker = replace(WORKER, decode_tokens=8)
    found = attention("auto", FOR_KVQ4, worker, format=KVQ4, group=8)
    assert (found.attention_fallback_reason, found.left_to_engine, len(found.transforms)) == (
        None,
        None,
        4,
    )


def test_a_cache_takes_only_a_profile_of_its_own_format():
    for profile in (None, SCALES, SHAPED):
        assert "kvq calibrate --cache kvq4" in attention("auto", profile, format=KVQ4).cause
    assert "use --kv-cache-dtype kvq4" in attention("auto", FOR_KVQ4).cause


@pytest.mark.parametrize(
    ("mode", "facts", "cause"),
    [
        ("stock", {}, "KVQ_ATTENTION is stock"),
        ("auto", {"index": None}, "a draft model's"),
        ("auto", {"layout_unsupported_reason": "a host cache"}, "a host cache"),
        ("auto", {"is_mla": True}, "it uses MLA"),
        ("auto", {"shares_with": "other"}, "several layers attend to its cache"),
        ("auto", {"attention_unsupported_reason": "another backend"}, "another backend"),
        ("auto", {"head_size": 32}, "from 64 to 256, not 32"),
        ("auto", {"has_sinks_or_softcap": True}, "sinks or capped logits"),
    ],
)
def test_kvq4_is_refused_and_never_left_to_the_engine(mode, facts, cause):
    worker = replace(WORKER, has_own_profile=True)
    found = attention(mode, FOR_KVQ4, worker, format=KVQ4, **facts).cause
    assert cause in found
    assert found.startswith("first cannot have a kvq4 cache")
    assert found.endswith("use an FP8 cache")


def test_the_fit_s_error_is_expected_only_where_the_cache_is_as_it_was_fitted():
    profile = replace(SHAPED, expected_error={0: (0.1, 0.2), 2: (0.3, 0.4)})
    assert planned(profile).expected_error == (0.1, 0.2)
    assert planned(profile, index=2).expected_error == (0.3, 0.4)
    assert planned(profile, index=2, format=E5M2).expected_error is None
    unshaped = plan(
        replace(WORKER, has_own_profile=True), [replace(LAYER, fusing_pass="x")], profile
    )
    assert unshaped["first"].expected_error is None


def test_only_plain_layers_that_kvq_writes_are_sampled():
    changes = ({}, {"custom_attention": "x"}, {"index": None}, {"write_unsupported_reason": "x"})
    layers = [replace(LAYER, name=str(at), **facts) for at, facts in enumerate(changes)]
    plans = plan(replace(WORKER, sampling_percent=1), layers, None).values()
    assert [one.is_sampled for one in plans] == [True, False, False, False]
    assert not planned(None).is_sampled


def test_the_default_serves_a_layer_that_cannot_take_its_scales_without_them():
    worker = replace(WORKER, has_own_profile=True, profile_is_optional=True)
    (found,) = plan(worker, [replace(LAYER, has_block_scales=True)], SHAPED).values()
    assert (found.scales, found.shaping) == (None, None)
    assert found.notes == ("no profile, because this cache has block scales of its own",)


def test_scales_that_a_refit_cannot_change_have_room_to_grow():
    worker = replace(WORKER, may_refit=True)
    fitted, fixed = (attention(mode, SHAPED, worker) for mode in ("auto", "stock"))
    assert (fitted.has_fixed_scales, fixed.has_fixed_scales) == (False, True)
    assert fixed.scales.k_scale == 1
    assert fixed.scales.v_scale.equal(16 * fitted.scales.v_scale)
