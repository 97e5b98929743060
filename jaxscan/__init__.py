"""Fast prefix scans, linear recurrences and reductions for JAX."""

from jaxscan import nn, reference, signal
from jaxscan._api import associative as _associative
from jaxscan._api import loop as _loop
from jaxscan._api import reductions as _reductions
from jaxscan._api import scans as _scans
from jaxscan._api import with_engine as _with_engine
from jaxscan._api.associativity import check_associative
from jaxscan._api.fusion import fuse
from jaxscan._api.tuning import autotune, explain
from jaxscan._patch import patch
from jaxscan._primitives.associative import run as _run_custom
from jaxscan._primitives.builtin import run as _run
from jaxscan._primitives.loop import run as _run_loop
from jaxscan._runtime.notes import FallbackWarning
from jaxscan._tuning.schedule import Schedule

__version__ = "0.2.0"

cumsum = _with_engine(_scans.cumsum, _run, __name__)
cumprod = _with_engine(_scans.cumprod, _run, __name__)
cummax = _with_engine(_scans.cummax, _run, __name__)
cummin = _with_engine(_scans.cummin, _run, __name__)
cumlogsumexp = _with_engine(_scans.cumlogsumexp, _run, __name__)
linear_recurrence = _with_engine(_scans.linear_recurrence, _run, __name__)
reduce = _with_engine(_reductions.reduce, _run, __name__)
associative_scan = _with_engine(_associative.associative_scan, _run_custom, __name__)
associative_reduce = _with_engine(_associative.associative_reduce, _run_custom, __name__)
scan = _with_engine(_loop.scan, _run_loop, __name__)

# A pickle names the module of its class, so that must be a public one.
Schedule.__module__ = __name__

__all__ = [
    "FallbackWarning",
    "Schedule",
    "associative_reduce",
    "associative_scan",
    "autotune",
    "check_associative",
    "cumlogsumexp",
    "cummax",
    "cummin",
    "cumprod",
    "cumsum",
    "explain",
    "fuse",
    "linear_recurrence",
    "nn",
    "patch",
    "reduce",
    "reference",
    "scan",
    "signal",
]
