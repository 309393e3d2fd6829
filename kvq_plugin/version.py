"""The versions of kvq and of the packages beside it."""

from collections.abc import Sequence
from importlib import metadata

__version__ = "0.2.0"


def installed_version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def is_among(version: str, releases: Sequence[str]) -> bool:
    """Whether 0.35.1+cu130, say, belongs to one of releases such as 0.35."""
    return any(f"{version.split('+')[0]}.".startswith(f"{release}.") for release in releases)
