"""The filters of `jaxscan.signal`, on `lax.scan`."""

from jax.lax import scan as _scan

from jaxscan._api import signal as _signal
from jaxscan._api import with_engine as _with_engine

lfilter = _with_engine(_signal.lfilter, _scan, __name__)
sosfilt = _with_engine(_signal.sosfilt, _scan, __name__)
sosfiltfilt = _with_engine(_signal.sosfiltfilt, _scan, __name__)

__all__ = ["lfilter", "sosfilt", "sosfiltfilt"]
