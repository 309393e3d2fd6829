"""A long text that needs no download: Python's language reference, and its standard library."""

import sysconfig
from itertools import chain, zip_longest
from pathlib import Path
from pydoc_data.topics import topics

NAME = "Python's language reference and library source, in turns"
_MODULES = "argparse difflib tarfile inspect doctest zipimport pdb mailbox configparser pickle"
_TURN_PARAGRAPHS = 12


def default_text() -> str:
    library = Path(sysconfig.get_path("stdlib"))
    code = [(library / f"{name}.py").read_text(encoding="utf-8") for name in _MODULES.split()]
    turns = zip_longest(_turns(list(topics.values())), _turns(code), fillvalue="")
    return "".join(chain.from_iterable(turns))


def _turns(documents: list[str]) -> list[str]:
    # The topics quote each other, and a repeated paragraph would only test copying.
    paragraphs = list(dict.fromkeys("\n\n".join(documents).split("\n\n")))
    starts = range(0, len(paragraphs), _TURN_PARAGRAPHS)
    return ["\n\n".join(paragraphs[at : at + _TURN_PARAGRAPHS]) + "\n\n" for at in starts]
