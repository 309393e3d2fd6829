import os

import pytest

from kvq_plugin.files import write_atomically


def test_a_failed_write_keeps_the_old_file_and_leaves_nothing(tmp_path, monkeypatch):
    path = tmp_path / "file"
    write_atomically(path, b"old")

    def full_disk(_):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        write_atomically(path, b"new")
    assert path.read_bytes() == b"old"
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("old_mode", "is_private", "mode"),
    [(None, False, 0o644), (0o640, False, 0o640), (None, True, 0o600), (0o644, True, 0o600)],
)
def test_the_mode_of_a_saved_file(tmp_path, request, old_mode, is_private, mode):
    inherited = os.umask(0o022)
    request.addfinalizer(lambda: os.umask(inherited))
    path = tmp_path / "file"
    if old_mode:
        path.touch(old_mode)
    write_atomically(path, b"new", is_private=is_private)
    assert path.stat().st_mode & 0o777 == mode
