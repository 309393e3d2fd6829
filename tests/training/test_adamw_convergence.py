import json

import adamw_convergence as convergence

from kvq_plugin.sources.text import VERIFICATION_TEXT


def test_a_short_run_on_real_text_learns_as_adamw_does(tmp_path, monkeypatch):
    sizes = {"LAYERS": 1, "WIDTH": 32, "CONTEXT": 16, "BATCH": 8, "WARM_UP": 5, "LR": 0.01}
    for name, value in sizes.items():
        monkeypatch.setattr(convergence, name, value)
    convergence.main([str(VERIFICATION_TEXT), str(tmp_path / "run"), "--steps=60", "--seeds=1"])
    losses = json.loads((tmp_path / "run.json").read_text())["held_out_loss"]
    (ours,), (theirs,) = losses["FP8AdamW"], losses[convergence.BASELINE]
    assert ours[-1] < 0.7 * ours[0]
    assert abs(ours[-1] / theirs[-1] - 1) < 0.01
    assert (tmp_path / "run.png").read_bytes().startswith(b"\x89PNG")
