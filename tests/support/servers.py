"""A server in a process of its own, and requests to it."""

import contextlib
import json
import time
import urllib.error
import urllib.request

from kvq_plugin import server_process

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Server(server_process.Server):
    def request(self, path, body=None, *, key=None, timeout=300):
        """The reply's status and contents. With a body, it is a POST."""
        headers = {"Content-Type": "application/json"}
        if key:
            headers["Authorization"] = f"Bearer {key}"
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, headers)
        try:
            with _DIRECT.open(request, timeout=timeout) as reply:
                return reply.status, reply.read()
        except urllib.error.HTTPError as error:
            return error.code, error.read()

    def wait_until_ready(self, path="/health", timeout=900):
        deadline = time.monotonic() + timeout
        while self.process.poll() is None and time.monotonic() < deadline:
            if self.is_ready(path, timeout=30):
                return
            time.sleep(0.2)
        raise RuntimeError(f"the server did not start:\n{self.log.read_text()[-6000:]}")


@contextlib.contextmanager
def running(command, log, environment=None):
    with server_process.running(command, log, environment) as server:
        yield Server(server.url, server.log, server.process)
