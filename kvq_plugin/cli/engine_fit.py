"""The command's side of `kvq calibrate --engine`: it starts the engine, and waits for the fit."""

import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from kvq_plugin.cli.options import Engine
from kvq_plugin.cli.output import progress_bar, warn
from kvq_plugin.cli.signals import exit_on_signals
from kvq_plugin.engines.job import VARIABLE, Job, Report
from kvq_plugin.errors import InputError
from kvq_plugin.fit.settings import Settings
from kvq_plugin.profile.load import load_profile
from kvq_plugin.profile.profile import Profile
from kvq_plugin.server_process import Server, running

_POLL_SECONDS = 0.2
_ERROR_LINE = re.compile(r"(?:\b[\w.]*(?:Error|Exception)|: error): .+")
# A warning, or an optional import that failed, with its traceback. The engine goes on after those.
_HARMLESS = re.compile(r"(?im)^.*(?:warn|failed to import$).*(?:\nTraceback.*\n(?: .*\n)*.*)?")
_RAY_PREFIXES = "VLLM_RAY_EXTRA_ENV_VAR_PREFIXES_TO_COPY"  # Ray's workers inherit nothing else.
_WITHOUT_PROFILE = {
    "KVQ_DISABLE": "0",
    "KVQ_PROFILE": "none",
    "KVQ_DRAFT_PROFILE": "",
    "KVQ_PEERS_PROFILE": "",
    "KVQ_ATTENTION": "auto",
}


def fit_in_engine(
    engine: Engine, arguments: Sequence[str], settings: Settings, text: Path | None
) -> Profile:
    command = engine.launch.command(arguments)
    with exit_on_signals(), tempfile.TemporaryDirectory(prefix="kvq-") as scratch:
        job = Job(settings=settings, text=text and text.absolute(), folder=Path(scratch))
        environment = {
            **engine.launch.environment(),
            **_WITHOUT_PROFILE,
            _RAY_PREFIXES: ",".join(filter(None, [os.environ.get(_RAY_PREFIXES), "KVQ_"])),
            VARIABLE: job.model_dump_json(),
        }
        warn(f"starting {engine.value}, which loads the model first")
        with (
            running(command, job.folder / "log", environment) as server,
            progress_bar("Calibrating") as advance,
        ):
            report = _wait(job, server, advance)
        for warning in report.warnings:
            warn(warning)
        return load_profile(job.profile_path)


def _wait(job: Job, server: Server, advance: Callable[[float], None]) -> Report:
    while True:
        has_ended, is_done = server.process.poll() is not None, job.profile_path.exists()
        report = Report()
        if job.report_path.exists():
            report = Report.model_validate_json(job.report_path.read_bytes())
        if report.error:
            raise InputError(report.error)
        if is_done:
            return report
        if has_ended:
            raise _failure(server.log)
        if server.is_ready():
            raise InputError("the engine started without kvq's plugin; see `kvq doctor`")
        advance(report.share_done)
        time.sleep(_POLL_SECONDS)


def first_error(log: str) -> str:
    """An engine's last lines only say that a worker failed."""
    error = _ERROR_LINE.search(_HARMLESS.sub("", log)) or _ERROR_LINE.search(log)
    return error[0].removeprefix(": ") if error else "it gave no error"


def _failure(log: Path) -> InputError:
    first = first_error(log.read_text(errors="replace"))
    with tempfile.NamedTemporaryFile(prefix="kvq-engine-", suffix=".log", delete=False) as kept:
        shutil.copyfile(log, kept.name)
    return InputError(f"the engine stopped before the fit was done; see {kept.name}. {first}")
