"""What `kvq serve` hands to vLLM."""

import shutil

import pytest

from kvq_plugin.engines.vllm import launch
from support.commands import refusal


@pytest.fixture
def install_plugin(tmp_path, monkeypatch):
    def install(*groups):
        folder = tmp_path / "other-1.0.dist-info"
        folder.mkdir()
        (folder / "METADATA").write_text("Name: other\nVersion: 1.0\n")
        sections = (f"[vllm.{group}_plugins]\n{name} = other:main\n" for group, name in groups)
        (folder / "entry_points.txt").write_text("".join(sections))
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.delenv("VLLM_PLUGINS", raising=False)

    return install


def test_other_plugins_stay_on_and_other_endpoints_stay_off(install_plugin, monkeypatch):
    install_plugin(("general", "models"), ("platform", "card"), ("endpoint", "routes"))
    names = launch.environment()["VLLM_PLUGINS"].split(",")
    assert {"models", "card", "kvq"} <= set(names)
    assert "routes" not in names
    for chosen, expected in (("routes", "routes,kvq"), ("", "kvq"), ("kvq,card", "kvq,card")):
        monkeypatch.setenv("VLLM_PLUGINS", chosen)
        assert launch.environment() == {"VLLM_PLUGINS": expected}


def test_a_plugin_whose_routes_would_come_with_it_is_the_users_choice(install_plugin):
    install_plugin(("general", "both"), ("endpoint", "both"))
    assert "would also switch on its HTTP routes" in refusal("serve", "model")


def test_fp8_is_added(monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda name, path: name)
    assert launch.command(["a b; c"]) == ["vllm", "serve", "a b; c", "--kv-cache-dtype", "fp8"]
    assert launch.command(["model"], "kvq4")[-1] == "kvq4"


def test_a_bad_profile_is_refused_before_the_engine_starts(tmp_path):
    assert "absent: No such file" in refusal("serve", "model", "--profile", tmp_path / "absent")
