"""A fit that `kvq calibrate --engine` asks of an engine's workers, and how they answer it."""

import os
from pathlib import Path

from pydantic import BaseModel

from kvq_plugin.fit.settings import Settings

VARIABLE = "KVQ_CALIBRATION_JOB"  # private: both ends are the same kvq


class Report(BaseModel):
    share_done: float = 0
    warnings: list[str] = []
    error: str | None = None


class Job(BaseModel):
    settings: Settings
    text: Path | None  # None for the built-in one, which each machine has in its own place
    folder: Path  # for the answers

    @classmethod
    def from_environment(cls) -> "Job | None":
        text = os.environ.get(VARIABLE)
        return cls.model_validate_json(text) if text else None

    @property
    def report_path(self) -> Path:
        return self.folder / "report.json"

    @property
    def profile_path(self) -> Path:
        return self.folder / "profile.safetensors"
