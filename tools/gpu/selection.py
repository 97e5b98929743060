"""A pytest plugin: `--backend NAME` keeps the tests that run on that back end.

Time may run out, so every test function has its first case run before any has its second, and in
each such round those of generated kernels come first. Failures are printed at once.
"""

from __future__ import annotations

import collections
import inspect
import itertools
import os
from collections.abc import Iterator

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--backend", required=True, help="such as gpu or emulator")


def _runs_on(item: pytest.Item, backend: str) -> bool:
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
    return any(hasattr(x, "platform") and getattr(x, "name", None) == backend for x in parameters)


def _is_generated(item: pytest.Item) -> bool:
    """Such a test takes the fixture `generating`, or calls `generating_on` itself."""
    assert isinstance(item, pytest.Function)
    return "generating" in inspect.getsource(item.function)


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    cases: dict[str, Iterator[int]] = collections.defaultdict(itertools.count)
    order = {
        item: (next(cases[item.nodeid.partition("[")[0]]), not _is_generated(item))
        for item in items
        if _runs_on(item, config.getoption("backend"))
    }
    items[:] = sorted(order, key=order.__getitem__)


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    if report.failed and "PYTEST_XDIST_WORKER" not in os.environ:
        print(f"\n{report.nodeid} failed:\n{report.longreprtext[-3000:]}", flush=True)
