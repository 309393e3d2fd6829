"""Arguments that several commands share."""

from enum import Enum
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Annotated

import typer

from kvq_plugin.errors import InputError

Model = Annotated[str, typer.Argument(help="A hub name or a folder.", show_default=False)]
ModelAndFlags = Annotated[
    list[str],
    typer.Argument(
        metavar="MODEL [ENGINE FLAGS]...", help="The engine gets all that kvq does not know."
    ),
]
ServedProfile = Annotated[
    str | None,
    typer.Option(
        help="By default, one is fitted at the first start and reused. Or none; auto, which stops "
        "where the default would serve without one; a path or hf://ORG/REPO; or bundled, for the "
        "model's own kvq.profile. The same as setting KVQ_PROFILE."
    ),
]
Text = Annotated[
    Path | None,
    typer.Option(
        help="Plain text, or prompts or chats in JSON, JSON Lines or Parquet. "
        "By default, a built-in text."
    ),
]
Device = Annotated[
    str, typer.Option(help="auto spreads the model over the GPUs, if any. Or cpu, cuda:1, ...")
]
Dtype = Annotated[
    str,
    typer.Option(help="auto is float32 if the model fits, and else 16 bits. Or bfloat16, float16."),
]
TrustRemoteCode = Annotated[
    bool, typer.Option("--trust-remote-code", help="Run the model's own Python code.")
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def require_key(key: str | None, flag: str) -> None:
    if key is not None and not (key.strip() and key.isascii() and key.isprintable()):
        raise InputError(f"{flag} must be printable ASCII and not empty")


class Attention(str, Enum):
    KVQ = "kvq"
    STOCK = "stock"


class Cache(str, Enum):
    FP8 = "fp8"
    KVQ4 = "kvq4"


class Engine(str, Enum):
    VLLM = "vllm"
    SGLANG = "sglang"

    @property
    def launch(self) -> ModuleType:
        return import_module(f"kvq_plugin.engines.{self.value}.launch")
