"""Whether two names, each a hub name or a folder, are likely to mean the same model."""

import re
from pathlib import Path

_HUB_NAME = re.compile(r"(?P<owner>\w[\w.-]*)/(?P<name>[\w.-]+)")
_HUB_CACHE = re.compile(r"/models--(?:(?P<owner>[^/]+?)--)?(?P<name>[^/]+)/snapshots/[^/]+$")
_FOLDER = re.compile(r"(?:(?P<owner>[^/]+?)--)?(?P<name>[^/]*)$")


def is_same_model(first: str, second: str) -> bool:
    """Owners are compared only where both names have one."""
    return any(
        name == other_name and (owner == other_owner or None in (owner, other_owner))
        for owner, name in _readings(first)
        for other_owner, other_name in _readings(second)
    )


def _readings(text: str) -> list[tuple[str | None, str]]:
    """A link goes by its own name and by its target's."""
    path = Path(text)
    if (hub_name := _HUB_NAME.fullmatch(text.lower())) and not path.is_dir():
        return [(hub_name["owner"], hub_name["name"])]
    folders = (str(one).lower() for one in (path.absolute(), path.resolve()))
    matches = (_HUB_CACHE.search(folder) or _FOLDER.search(folder) for folder in folders)
    return [(match["owner"], match["name"]) for match in matches if match]
