"""Where `-o` may write."""

import os
import stat

import pytest

import kvq_plugin as kvq
from kvq_plugin.profile.native import save_profile
from support.commands import refusal, succeed
from support.models import make_profile, save_model


@pytest.fixture
def model(tmp_path):
    return save_model(tmp_path / "model")


@pytest.fixture(params=["calibrate", "export", "verify"])
def command(request, model, tmp_path):
    (text := tmp_path / "text.txt").write_text("Rain fell on the old tin roof all night. " * 4)
    succeed("calibrate", model, "--text", text, "-o", profile := tmp_path / "p")
    return {
        "calibrate": ["calibrate", model, "--text", text, "-o"],
        "export": ["export", profile, "--to", "sglang-json", "-o"],
        "verify": ["verify", model, "--profile", profile, "--text", text, "--report"],
    }[request.param]


def test_no_file_of_a_model_is_replaced_but_kvqs_own_is(command, model, tmp_path):
    before = {path: path.read_bytes() for path in model.iterdir()}
    (tmp_path / "link").symlink_to(model / "config.json")
    for output in (*before, tmp_path / "link"):
        assert "part of a model" in refusal(*command, output)
    assert {path: path.read_bytes() for path in model.iterdir()} == before
    for _ in range(2):
        succeed(*command, model / "kvq-output")


def test_a_pipe_and_a_folder_are_refused(command, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    assert "pipe or a device" in refusal(*command, tmp_path / "pipe")
    assert "is a folder" in refusal(*command, tmp_path)
    assert (tmp_path / "pipe").is_fifo()


def test_a_link_and_a_private_mode_are_kept(tmp_path):
    (target := tmp_path / "target").write_bytes(b"old")
    target.chmod(0o600)
    (tmp_path / "link").symlink_to("target")
    save_profile(make_profile(), tmp_path / "link")
    assert (tmp_path / "link").is_symlink()
    assert stat.S_IMODE(target.stat().st_mode) == 0o600
    assert len(kvq.load_profile(target).layers) == 3
