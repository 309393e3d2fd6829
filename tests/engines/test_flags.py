import pytest

from kvq_plugin.engines.flags import with_cache_dtype


def is_added(*flags):
    return with_cache_dtype(flags, "fp8") == [*flags, "--kv-cache-dtype", "fp8"]


def test_a_flag_chooses_the_dtype():
    assert is_added("model")
    assert not is_added("--kv-cache-dtype", "auto")
    assert not is_added("--kv_cache_dtype=fp8")


@pytest.mark.parametrize(
    ("contents", "added"),
    [
        ("\ufeffkv_cache_dtype: fp8_e5m2\r\n", False),
        ('{"kv-cache-dtype": "auto"}', False),
        ("# kv-cache-dtype: auto\n", True),
        ("kv-cache-dtype:\n", True),
        ("speculative-config:\n  kv_cache_dtype: auto\n", True),
        ("chat-template: |\n  kv-cache-dtype: auto\n", True),
    ],
)
def test_only_a_top_level_value_in_a_config_file_chooses_it(tmp_path, contents, added):
    (tmp_path / "c.yaml").write_text(contents)
    assert is_added("--config", str(tmp_path / "c.yaml")) == added


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (b"a: 1\n b: 2", "not valid YAML on line 2"),
        (b"- a", "one `flag: value` on each line"),
        (b"[" * 5000, "not valid YAML"),
        ("a: 1".encode("utf-16"), "save it as UTF-8"),
        (b"a: &a [*a]", "aliases"),
        (b" " * 2**19, "at most 256 KiB"),
    ],
    ids=["syntax", "list", "nesting", "UTF-16", "cycle", "size"],
)
def test_a_bad_config_file_is_named_with_its_cause(tmp_path, contents, cause):
    (tmp_path / "c.yaml").write_bytes(contents)
    with pytest.raises(ValueError, match=f"c.yaml: .*{cause}"):
        is_added("--config", str(tmp_path / "c.yaml"))


def test_an_alias_bomb_is_refused_before_it_is_expanded(tmp_path):
    lines = [f"k{at}: &k{at} {{<<: [{f'*k{at - 1}, ' * 9}]}}" for at in range(1, 30)]
    (tmp_path / "c.yaml").write_text("\n".join(["k0: &k0 {a: 1}", *lines]))
    with pytest.raises(ValueError, match="once its aliases are expanded"):
        is_added("--config", str(tmp_path / "c.yaml"))
