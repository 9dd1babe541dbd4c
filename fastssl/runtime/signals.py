"""The signals that ask a process to stop."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from fastssl.errors import Stopped

STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1") if hasattr(signal, name)]
STOPPING = threading.Event()  # set from a stop signal to the end of its block, for threads that would wait long


@contextmanager
def on_stop_signals(handle: Callable[[int], None]) -> Iterator[None]:
    """Within the block, a stop signal calls `handle` with its number."""

    def handler(number: int, _: object) -> None:
        STOPPING.set()
        handle(number)

    previous = {}
    for number in STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ():
        under_nohup = number.name == "SIGHUP" and signal.getsignal(number) == signal.SIG_IGN
        if not under_nohup:
            previous[number] = signal.signal(number, handler)
    try:
        yield
    finally:
        for number, earlier in previous.items():
            signal.signal(number, earlier)
        if previous:
            STOPPING.clear()


def stop_now(number: int) -> None:
    """As an exception, so that workers are ended and partial files removed on the way out."""
    raise Stopped(f"Stopped by {signal.Signals(number).name}.", number)
