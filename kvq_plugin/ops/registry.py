"""Defines the ops in `torch.ops.kvq`. Each fills tensors that it is given and returns nothing."""

import warnings
from collections.abc import Callable
from typing import Any

import torch

from kvq_plugin.ops import kernels

_LIBRARY = torch.library.Library("kvq", "DEF")
kernels.load()


def define_op(
    schema: str,
    *,
    check: Callable[..., None],
    reference: Callable[..., None],
    unpack: Callable[..., tuple[Any, ...]] = lambda *args: args,
) -> None:
    """Define an op whose fake is `check`, and which runs `reference` wherever it has no kernel.

    `unpack` turns the schema's flat arguments into theirs.
    """
    name = _LIBRARY.define(schema)

    def run_reference(*args: Any) -> None:
        is_cuda, args = args[0].is_cuda, unpack(*args)
        check(*args)
        if is_cuda:
            warnings.warn(
                f"Running kvq's slow PyTorch reference on the GPU: {kernels.load()}", stacklevel=1
            )
        with torch.no_grad():
            reference(*args)

    _LIBRARY.impl(name, run_reference, "CompositeExplicitAutograd")
    torch.library.register_fake(f"kvq::{name}", lambda *args: check(*unpack(*args)), lib=_LIBRARY)
