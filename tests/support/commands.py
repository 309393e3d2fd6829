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
