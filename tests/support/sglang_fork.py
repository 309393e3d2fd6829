"""Starts `kvq serve --engine sglang` in a fork of a process that has imported SGLang already.

Those imports are two thirds of a start. The plugin is still loaded by the server itself.
"""

import contextlib
import multiprocessing
import os
import runpy
import sys
import threading
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from kvq_plugin import server_process
from support import servers

_PRELOADED = [
    "sglang.launch_server",
    "sglang.srt.entrypoints.http_server",
    "sglang.srt.models.registry",
    "kvq_plugin.cli",
]
READ_AT_IMPORT = {"KVQ_TEST_SPAWN", "TRITON_INTERPRET"}


_starting = threading.Lock()  # Some tests start servers side by side.


@contextlib.contextmanager
def running(command, log, environment):
    forking = SimpleNamespace(Popen=_Popen, DEVNULL=None)
    with contextlib.ExitStack() as stack:
        with _starting, mock.patch.object(server_process, "subprocess", forking):
            server = stack.enter_context(servers.running(command, log, environment))
        yield server


class _Popen:
    """What `server_process` uses of one."""

    def __init__(self, command, *, stdout, env, **_):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(_PRELOADED)
        self._process = context.Process(target=_serve, args=(command, stdout.name, env))
        with mock.patch.dict(os.environ, HF_HUB_OFFLINE="1"):
            self._process.start()
        self.pid, self.wait = self._process.pid, self._process.join

    def poll(self):
        return self._process.exitcode


def _serve(command, log, environment):
    os.setsid()
    with Path(log).open("w") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    sys.path += environment.get("PYTHONPATH", "").split(os.pathsep)
    os.execve = _run_module
    _run_module(None, command, environment)


def _run_module(_, command, environment):
    _, _, module, *sys.argv[1:] = command
    os.environ.clear()
    os.environ.update(environment)
    runpy.run_module(module, run_name="__main__", alter_sys=True)
