"""Where an engine keeps a profile that it fitted. The first that is stored under a key stays."""

import tempfile
from pathlib import Path

from kvq_plugin.errors import InputError, about_file
from kvq_plugin.profile.load import load_profile
from kvq_plugin.profile.native import save_profile
from kvq_plugin.profile.profile import Profile

_LAYOUT, _FILE_NAME, _KEY_DIGITS = "v1", "profile.safetensors", 32


class StoredProfile:
    def __init__(self, store: Path, key: str) -> None:
        self._store = store
        self.path = store / f"{_LAYOUT}-{key[:_KEY_DIGITS]}" / _FILE_NAME

    def find(self) -> Profile | None:
        """None only where a new one could be stored, so that no fit is done in vain."""
        try:
            if not self.path.exists():
                self._store.mkdir(parents=True, exist_ok=True)
                for folder in filter(Path.exists, (self._store, self.path.parent)):
                    tempfile.TemporaryDirectory(dir=folder).cleanup()
                return None
        except OSError as error:
            raise InputError(
                f"kvq has no profile for this model yet, and cannot store one in "
                f"{self.path.parent}: {error.strerror}. Set KVQ_PROFILE_DIR to a folder that "
                "it can write."
            ) from None
        try:
            return load_profile(self.path)
        except InputError as error:
            raise InputError(
                f"kvq cannot use its stored profile. Delete {self.path.parent}, and "
                f"the next start fits it again. {error}"
            ) from None

    def keep(self, profile: Profile) -> Profile:
        """The profile to serve: this one, unless another replica was first."""
        with (
            about_file(self._store),
            tempfile.TemporaryDirectory(prefix=".partial", dir=self._store) as scratch,
        ):
            folder = Path(scratch, "entry")
            folder.mkdir()
            save_profile(profile, folder / _FILE_NAME)
            # Unlike a file, a folder that holds something is never replaced. That needs no lock,
            # which a crashed replica could leave behind.
            try:
                folder.rename(self.path.parent)
            except OSError:
                if not self.path.exists():  # The folder holds something else.
                    (folder / _FILE_NAME).rename(self.path)
        return load_profile(self.path)
