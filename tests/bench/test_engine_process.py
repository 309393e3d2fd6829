"""An engine's process ends with its block."""

import subprocess
import sys

PROGRAM = """
import multiprocessing, pathlib, sys
from kvq_plugin.bench.engine_process import started

# As vLLM's executor does, this engine holds a lock between processes.
engine = multiprocessing.get_context("spawn").Lock
with started(engine, {}, pathlib.Path(sys.argv[1])) as call:
    print(call("acquire"))
"""


def test_an_engine_that_ends_leaves_no_warning(tmp_path):
    command = [sys.executable, "-c", PROGRAM, tmp_path / "log"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert (done.stdout, done.stderr) == ("True\n", "")
