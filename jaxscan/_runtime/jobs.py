"""Runs compilers side by side, and stops them all if the caller is interrupted."""

from __future__ import annotations

import collections
import concurrent.futures
import contextlib
import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

_POLL_SECONDS = 0.05
_thread = threading.local()  # In a helper thread, `stop` is the event that cancels its job.


def run_all(jobs: Sequence[Callable[[], None]]) -> None:
    """Runs them on this thread and helpers. If one raises, the others are cancelled.

    A ThreadPoolExecutor would refuse work once the main thread has ended, though others go on.
    """
    pending, stop = collections.deque(jobs), threading.Event()
    errors: list[BaseException] = []

    def take_jobs() -> None:
        _thread.stop = stop
        try:
            while not stop.is_set():
                try:
                    job = pending.popleft()
                except IndexError:
                    return
                job()
        except BaseException as error:
            errors.append(error)
            stop.set()
        finally:
            del _thread.stop

    helpers = []
    try:
        with contextlib.suppress(RuntimeError):  # Python 3.12.1 starts no thread after that either.
            for _ in range(min(len(jobs), os.cpu_count() or 1) - 1):
                helper = threading.Thread(target=take_jobs)
                helper.start()
                helpers.append(helper)
        take_jobs()
        for helper in helpers:
            # An interrupted `join` can mark a thread as finished while it still runs.
            while helper.is_alive():
                time.sleep(_POLL_SECONDS / 10)
    finally:
        stop.set()
        for helper in helpers:
            helper.join()
    if errors:
        raise errors[0]


def run_program(
    command: Sequence[Any], timeout: float, **environment: str
) -> subprocess.CompletedProcess[str]:
    """Its `stdout` has its errors too. Raises OSError or subprocess.TimeoutExpired.

    However this ends, the program does not outlast it, and nor do the program's children.
    """
    deadline, stop = time.monotonic() + timeout, getattr(_thread, "stop", threading.Event())
    with subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=os.environ | environment,
        errors="replace",
        start_new_session=True,
    ) as process:
        try:
            while not stop.is_set():
                try:
                    output, _ = process.communicate(timeout=_POLL_SECONDS)
                except subprocess.TimeoutExpired:
                    if time.monotonic() > deadline:
                        raise
                else:
                    return subprocess.CompletedProcess(command, process.returncode, output)
            raise concurrent.futures.CancelledError
        finally:
            if process.returncode is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
