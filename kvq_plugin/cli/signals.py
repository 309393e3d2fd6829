"""Lets a command clean up when it is told to end."""

import asyncio
import contextlib
import signal
import sys
from collections.abc import Coroutine, Iterator

_ENDING = (signal.SIGTERM, signal.SIGHUP)


def _unclaimed(*numbers: signal.Signals) -> list[signal.Signals]:
    """The signals that still have their default handler. nohup ignores SIGHUP."""
    defaults = (signal.SIG_DFL, signal.default_int_handler)
    return [number for number in numbers if signal.getsignal(number) in defaults]


@contextlib.contextmanager
def exit_on_signals() -> Iterator[None]:
    """Makes SIGTERM and SIGHUP unwind the stack, as Ctrl-C does."""
    with contextlib.ExitStack() as stack:
        for number in _unclaimed(*_ENDING):
            signal.signal(number, lambda received, _: sys.exit(128 + received))
            stack.callback(signal.signal, number, signal.SIG_DFL)
        yield


def run_until_signalled(loop: asyncio.AbstractEventLoop, work: Coroutine[None, None, None]) -> bool:
    """Whether a signal cut it short. One that raised would do so inside any task, and again in
    each task that awaits it, so the loop takes them between tasks."""
    task, signalled = loop.create_task(work), asyncio.Event()
    with contextlib.ExitStack() as stack:
        for number in _unclaimed(signal.SIGINT, *_ENDING):
            loop.add_signal_handler(number, signalled.set)
            stack.callback(loop.remove_signal_handler, number)
        ends = [task, loop.create_task(signalled.wait())]
        loop.run_until_complete(asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED))
        # Before Python 3.12, a `wait_for` that is just finishing swallows a cancellation.
        while pending := asyncio.all_tasks(loop):
            for one in pending:
                one.cancel()
            loop.run_until_complete(asyncio.wait(pending, timeout=0.1))
    if not task.cancelled():
        task.result()
    return task.cancelled()
