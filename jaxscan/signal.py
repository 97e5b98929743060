"""Digital filters, as in `scipy.signal`, under every transform of JAX."""

from jaxscan._api import signal as _signal
from jaxscan._api import with_engine as _with_engine
from jaxscan._primitives.loop import scan_named as _scan_named

lfilter = _with_engine(_signal.lfilter, _scan_named("lfilter"), __name__)
sosfilt = _with_engine(_signal.sosfilt, _scan_named("sosfilt"), __name__)
sosfiltfilt = _with_engine(_signal.sosfiltfilt, _scan_named("sosfiltfilt"), __name__)

__all__ = ["lfilter", "sosfilt", "sosfiltfilt"]
