"""Runs an adapter's `dry_run` module in child processes, and tells refusals from failures."""

import gc
import multiprocessing
import os
import re
import signal
import traceback
from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import torch
from pydantic import ValidationError

from kvq_plugin.engines.dry_run import gpu, worker
from kvq_plugin.engines.dry_run.cards import Card
from kvq_plugin.engines.dry_run.outcome import Outcome
from kvq_plugin.engines.dry_run.stubs import override, stub
from kvq_plugin.errors import InputError, one_line

_MOST_SECONDS = 180


class _BadFlags(InputError):
    """The engine's parser rejects them."""


def dry_run(
    engine: str, card: Card, environment: dict[str, str], arguments: list[str], cache: str | None
) -> Outcome:
    adapter = import_module(f"kvq_plugin.engines.{engine}.dry_run")
    outcome = Outcome(engine=adapter.ENGINE)
    if find_spec(engine) is None:
        outcome.cannot_tell = f"it is not installed here; install it with `pip install {engine}`"
        return outcome

    def run() -> Outcome:
        os.environ.update(environment)
        prepare(adapter, card)
        return start(adapter, arguments, cache, outcome)

    return in_child(run, outcome)


def prepare(adapter: ModuleType, card: Card) -> None:
    gc.set_threshold(200_000)  # The imports make millions of objects, and free none.
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
    stub("torch", "set_num_threads")
    gpu.simulate(card, adapter.KERNEL_LIBRARIES)
    override("argparse:ArgumentParser", error=_reject_flags)
    adapter.prepare()


def start(
    adapter: ModuleType, arguments: list[str], cache: str | None, outcome: Outcome
) -> Outcome:
    config, stages = adapter.configure(arguments, cache, outcome)

    def start_stage(stage: int) -> Outcome:
        runtimes = worker.follow_startup()
        capacity = adapter.start(config, stage, outcome)
        worker.record(runtimes, capacity, outcome)
        return outcome

    for stage in range(stages):
        outcome = in_child(partial(start_stage, stage), outcome)
        if outcome.refusal or outcome.cannot_tell:
            return outcome.model_copy(update={"layers": [], "capacity": None})
    return outcome


def in_child(action: Callable[[], Outcome], outcome: Outcome) -> Outcome:
    """An engine's state is global, and cannot be undone. A failure is noted in `outcome`."""
    receiver, sender = multiprocessing.Pipe(duplex=False)
    if not (child := os.fork()):
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(_MOST_SECONDS)
            for stream in (0, 1, 2):
                os.dup2(os.open(os.devnull, os.O_RDWR), stream)
            sender.send(action())
        except (Exception, SystemExit) as error:
            sender.send(error if isinstance(error, _BadFlags) else _failed(outcome, error))
        finally:
            os._exit(0)
    sender.close()
    try:
        result: Outcome | InputError = receiver.recv()
    except EOFError:
        outcome.cannot_tell = f"its dry run crashed, or took over {_MOST_SECONDS} s"
        return outcome
    finally:
        os.waitpid(child, 0)
    if isinstance(result, InputError):
        raise result
    return result


def _failed(outcome: Outcome, error: BaseException) -> Outcome:
    """Only what is raised on purpose is a refusal. The simulation may have caused the rest."""
    frames = traceback.extract_tb(error.__traceback__)
    frame = next(one for one in reversed(frames) if "/pydantic/" not in one.filename)
    message, is_explicit = str(error), (frame.line or "").startswith(("raise", "assert"))
    if isinstance(error, ValidationError):
        causes = (" ".join([*map(str, one["loc"]), one["msg"]]) for one in error.errors())
        message, is_explicit = "; ".join(causes).removeprefix("Value error, "), True
    is_refusal = (
        is_explicit
        and isinstance(error, ValueError | AssertionError | NotImplementedError)
        and frame.filename.startswith(import_module(outcome.engine.lower()).__path__[0])
        and not re.search("[Ii]mport|[Ii]nstall|Stub", message)
    )
    if is_refusal or isinstance(error, InputError):
        outcome.refusal = one_line(message or f"`{frame.line}` fails")
    else:
        place = f"{frame.filename}:{frame.lineno}"
        outcome.cannot_tell = one_line(f"{place} raised {type(error).__name__}: {message}")
    return outcome


def _reject_flags(parser: Any, message: str) -> None:
    raise _BadFlags(f"{parser.prog}: {message}")
