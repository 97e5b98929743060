"""The layers of `jaxscan.nn` in plain JAX, which works on a chunk of steps at a time."""

from jaxscan._api import nn as _nn
from jaxscan._api import with_engine as _with_engine
from jaxscan._primitives.layer import run_chunked as _run

selective_scan = _with_engine(_nn.selective_scan, _run, __name__)
linear_attention = _with_engine(_nn.linear_attention, _run, __name__)
gated_delta_rule = _with_engine(_nn.gated_delta_rule, _run, __name__)

__all__ = ["gated_delta_rule", "linear_attention", "selective_scan"]
