"""The versions of kvq and of the packages beside it."""

from importlib import metadata

__version__ = "0.1.0"


def installed_version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None
