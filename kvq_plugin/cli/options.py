"""Arguments that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

Model = Annotated[str, typer.Argument(help="A hub name or a folder.", show_default=False)]
Text = Annotated[
    Path | None,
    typer.Option(
        help="Plain text, or JSONL of prompts or chat messages. By default, a built-in text."
    ),
]
Device = Annotated[
    str, typer.Option(help="auto spreads the model over the GPUs, if any. Or cpu, cuda:1, ...")
]
TrustRemoteCode = Annotated[
    bool, typer.Option("--trust-remote-code", help="Run the model's own Python code.")
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
