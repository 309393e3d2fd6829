"""Runs `kvq` as a user would."""

import json
import sys

from typer.testing import CliRunner

from kvq_plugin.cli import app

KVQ = [sys.executable, "-m", "kvq_plugin"]


def run(*arguments):
    return CliRunner().invoke(
        app, [str(argument) for argument in arguments], catch_exceptions=False
    )


def succeed(*arguments):
    result = run(*arguments)
    assert result.exit_code == 0, result.output
    return result.stdout


def refusal(*arguments):
    """The one line with which the command refuses."""
    result = run(*arguments)
    assert result.exit_code == 2, result.output
    line = result.stderr.splitlines()[-1]
    assert line.startswith("kvq: ")
    return line


def verified_kl(model, profile, *flags):
    """By variant, as `kvq verify` measures it."""
    found = succeed("verify", model, "--profile", profile, "--json", "--no-recall", *flags)
    return json.loads(found)["kl"]


def simulated_kl(model, store, text):
    """What the references lose: stock FP8, and the one profile in `store`."""
    (profile,) = store.glob("*/profile.safetensors")
    (path := store / "text").write_text(text)
    flags = ["--profile", profile, "--text", path, f"--length={len(text)}", "--no-recall", "--json"]
    return json.loads(run("verify", model, *flags, "--device=cpu").stdout)["kl"]


def simulated_kl_ratio(model, store, text):
    """Random weights give a fit nothing to find, and attend far back as much as near. So stock FP8
    beats kvq4 on them, and an engine is held to this ratio instead."""
    kl = simulated_kl(model, store, text)
    return kl["profile"] / kl["stock"]
