"""The SGLang adapter. SGLang calls `register` in each of its processes."""

from kvq_plugin.engines.settings import is_disabled, peers_profile
from kvq_plugin.errors import InputError

TESTED_VERSIONS = ("1.0.1",)
# The ids of the server's requests to its workers.
REPORT_REQUEST, RESET_REQUEST = "kvq:report", "kvq:reset"


def register() -> None:
    try:
        is_off = is_disabled()
    except InputError as error:
        raise SystemExit(f"kvq: {error}") from None  # SGLang would only log an Exception.
    from kvq_plugin.engines.sglang import patches

    if not is_off:
        patches.install()
    elif peers_profile():
        patches.install_peer_check()
