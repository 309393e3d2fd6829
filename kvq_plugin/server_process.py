"""Runs a server on a free loopback port, for the length of a `with` block."""

import contextlib
import os
import signal
import socket
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil

_EXIT_SECONDS = 30


@dataclass(frozen=True)
class Server:
    url: str
    log: Path
    process: subprocess.Popen[bytes]

    def is_ready(self, path: str = "/health", timeout: float = 2) -> bool:
        try:
            # The URL is plain HTTP, and loading certificates would slow each poll.
            reply = httpx.get(self.url + path, timeout=timeout, trust_env=False, verify=False)
        except httpx.TransportError:
            return False
        return reply.is_success


@contextlib.contextmanager
def running(
    command: Sequence[object], log: Path, environment: Mapping[str, str] | None = None
) -> Iterator[Server]:
    """Start `command --host 127.0.0.1 --port N`, and end it with all its children."""
    port = free_port()
    with log.open("w") as output:
        process = subprocess.Popen(
            [*map(str, command), "--host", "127.0.0.1", "--port", str(port)],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env={**os.environ, **(environment or {})},
            start_new_session=True,
        )
    try:
        yield Server(f"http://127.0.0.1:{port}", log, process)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        # A killed worker takes a moment to give its GPU back.
        deadline = time.monotonic() + _EXIT_SECONDS
        while _is_alive(process.pid) and time.monotonic() < deadline:
            time.sleep(0.05)


def _is_alive(group: int) -> bool:
    for process in psutil.process_iter():
        with contextlib.suppress(ProcessLookupError, psutil.Error):
            if os.getpgid(process.pid) == group and process.status() != psutil.STATUS_ZOMBIE:
                return True
    return False


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])
