"""The workers' side of `kvq calibrate --engine`."""

import contextlib
from typing import NoReturn

from kvq_plugin.engines.job import Job, Report
from kvq_plugin.engines.live import fitting
from kvq_plugin.engines.live.model import LiveModel
from kvq_plugin.errors import InputError
from kvq_plugin.files import write_atomically
from kvq_plugin.profile.native import save_profile
from kvq_plugin.sources import text


def carry_out(job: Job, model: LiveModel) -> NoReturn:
    """The engine then ends, so that it never serves, even if the command was killed."""
    is_reporter, report = _claim(job), Report()

    def on_progress(share: float) -> None:
        report.share_done = share
        if is_reporter:
            write_atomically(job.report_path, report.model_dump_json().encode())

    path = job.text or text.CALIBRATION_TEXT
    try:
        if is_reporter:
            report.warnings += [f"{path}: {one}" for one in text.omissions(path, model.tokenizer)]
        profile = fitting.fit(
            model, job.settings, path, on_progress=on_progress, on_warning=report.warnings.append
        )
    except InputError as error:
        refuse(job, str(error))
    on_progress(1)
    if is_reporter:
        save_profile(profile, job.profile_path)
    model.ranks.gather(None)  # A rank that ended now would take the reporter with it.
    raise SystemExit("kvq has fitted the profile, and stops the engine.")


def refuse(job: Job, cause: str) -> NoReturn:
    with contextlib.suppress(OSError):  # on another machine than the command's
        write_atomically(job.report_path, Report(error=cause).model_dump_json().encode())
    raise InputError(cause)


def _claim(job: Job) -> bool:
    """One worker on the command's machine reports."""
    try:
        (job.folder / "reporter").touch(exist_ok=False)
    except (FileExistsError, FileNotFoundError):
        return False
    return True
