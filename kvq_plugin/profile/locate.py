"""Finds a profile that travels with a model: in its folder, or on the Hugging Face Hub."""

import re
from pathlib import Path

from kvq_plugin.errors import InputError, about_file
from kvq_plugin.profile.checkpoint import find

BUNDLED = "bundled"
# Not .safetensors, because the engines load every such file in a model's folder as weights.
BUNDLED_NAME = "kvq.profile"

# A Path has only one slash after the colon.
_HUB = re.compile(r"hf:/+(?P<repository>[^/@]+/[^/@]+)(@(?P<revision>[^/]+))?(/(?P<file>.+))?")


def locate(given: Path, model: str | None = None, revision: str | None = None) -> Path:
    """The file or checkpoint on this machine. `model` is the served one's folder or hub name."""
    if str(given).lower() == BUNDLED and not given.exists():
        if model is None:
            raise InputError(f"{BUNDLED} needs a model; name its folder, or hf://ORG/REPO")
        if not Path(model).exists():
            return _download(model, revision, BUNDLED_NAME)
        if (found := bundled_in(Path(model))) is None:
            output = Path(model) / BUNDLED_NAME
            raise InputError(f"{model} has no {BUNDLED_NAME}; run `kvq calibrate -o {output}`")
        return found
    if str(given).startswith("hf:/"):
        if not (parts := _HUB.fullmatch(str(given))):
            raise InputError("a profile on the hub is named hf://ORG/REPO[@REVISION][/FILE]")
        return _download(parts["repository"], parts["revision"], parts["file"] or BUNDLED_NAME)
    return bundled_in(given.expanduser()) or given


def bundled_in(folder: Path) -> Path | None:
    with about_file(folder):
        return find(folder, BUNDLED_NAME) if folder.is_dir() else None


def _download(repository: str, revision: str | None, file: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repository, file, revision=revision))
    except Exception as error:  # The hub and its HTTP client each have errors of their own.
        raise InputError(f"cannot fetch {file} of {repository} from the hub: {error}") from error
