"""The same functions in plain JAX, on `lax` and `jnp`. JAX differentiates them."""

from jaxscan._api import associative as _associative
from jaxscan._api import loop as _loop
from jaxscan._api import reductions as _reductions
from jaxscan._api import scans as _scans
from jaxscan._api import with_engine as _with_engine
from jaxscan._api.associativity import check_associative
from jaxscan._reference.builtin import run as _run
from jaxscan._reference.custom import run as _run_custom
from jaxscan.reference import nn, signal

cumsum = _with_engine(_scans.cumsum, _run, __name__)
cumprod = _with_engine(_scans.cumprod, _run, __name__)
cummax = _with_engine(_scans.cummax, _run, __name__)
cummin = _with_engine(_scans.cummin, _run, __name__)
cumlogsumexp = _with_engine(_scans.cumlogsumexp, _run, __name__)
linear_recurrence = _with_engine(_scans.linear_recurrence, _run, __name__)
reduce = _with_engine(_reductions.reduce, _run, __name__)
associative_scan = _with_engine(_associative.associative_scan, _run_custom, __name__)
associative_reduce = _with_engine(_associative.associative_reduce, _run_custom, __name__)
scan = _with_engine(_loop.scan, lambda lax_scan, schedule: lax_scan(), __name__)

__all__ = [
    "associative_reduce",
    "associative_scan",
    "check_associative",
    "cumlogsumexp",
    "cummax",
    "cummin",
    "cumprod",
    "cumsum",
    "linear_recurrence",
    "nn",
    "reduce",
    "scan",
    "signal",
]
