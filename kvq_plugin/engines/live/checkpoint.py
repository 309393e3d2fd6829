"""The files from which an engine has loaded its model, and how it loaded them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
import transformers

from kvq_plugin.errors import InputError
from kvq_plugin.profile.fingerprint import tokenizer_fingerprint, weights_fingerprint


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    name: str  # on the hub, or a path
    revision: str | None
    download_dir: str | None
    tokenizer_name: str
    tokenizer_revision: str | None
    trust_remote_code: bool
    dtype: torch.dtype
    quantization: str | None
    load_format: str

    def load_tokenizer(self) -> Any:
        try:
            return transformers.AutoTokenizer.from_pretrained(
                self.tokenizer_name,
                revision=self.tokenizer_revision,
                trust_remote_code=self.trust_remote_code,
            )
        except Exception as error:  # The hub and the tokenizers each have errors of their own.
            raise InputError(f"cannot load the tokenizer {self.tokenizer_name}: {error}") from error

    def facts(self) -> dict[str, str | None]:
        """All that decides the model's numbers, and nothing that only names it."""
        tokenizer = self._folder(self.tokenizer_name, self.tokenizer_revision, None)
        model = self._folder(self.name, self.revision, self.download_dir)
        return {
            "weights": weights_fingerprint(model, self.load_format),
            "tokenizer": tokenizer_fingerprint(tokenizer),
            "dtype": str(self.dtype),
            "quantization": self.quantization,
        }

    @staticmethod
    def _folder(name: str, revision: str | None, cache: str | None) -> Path:
        if Path(name).exists():
            return Path(name)
        try:
            return Path(
                huggingface_hub.snapshot_download(
                    name,
                    revision=revision,
                    cache_dir=cache,
                    local_files_only=True,
                    allow_patterns=[],  # An engine downloads only the files that it needs.
                )
            )
        except Exception as error:  # The hub has errors of its own.
            raise InputError(
                f"kvq finds no files of {name} on this machine to fingerprint; "
                f"make a profile with `kvq calibrate --engine`, and name that ({error})"
            ) from error
