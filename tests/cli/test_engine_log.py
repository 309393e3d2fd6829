"""Which line of a failed engine's log `kvq calibrate --engine` quotes."""

import pytest

from kvq_plugin.cli.engine_fit import first_error


def traceback(error):
    return f'Traceback (most recent call last):\n  File "a.py", line 1, in f\n    g()\n{error}\n'


@pytest.mark.parametrize(
    "harmless",
    [
        "",
        "WARNING no kernel: ImportError: libx.so\n",
        "WARNING Using a slower kernel\n" + traceback("OSError: libx.so"),
        "Module codec was found but failed to import\n" + traceback("ModuleNotFoundError: codec"),
    ],
)
def test_the_cause_is_quoted_and_not_what_the_engine_survived(harmless):
    failure = traceback("KeyError: 'x'") + traceback("RuntimeError: a worker failed")
    assert first_error(f"{harmless}INFO loading\n{failure}") == "KeyError: 'x'"


def test_a_failure_straight_after_a_warning_is_still_quoted():
    assert first_error("WARNING slow\n" + traceback("KeyError: 'x'")) == "KeyError: 'x'"
