"""Schedules that put small inputs on CUDA's families, with tiles short enough to have several."""

from jaxscan import Schedule
from tests.support.internals import Request, dispatch

SMALL_TILES = {
    "rows": Schedule(family="rows", threads=64, tile=128),
    "row_reductions": Schedule(family="row_reductions", threads=64),
    "long_lines": Schedule(family="long_lines", threads=64, tile=256),
    "serial_panels": Schedule("serial", family="panels", threads=64, tile=6),
    "chained_panels": Schedule("chained", family="panels", threads=64, tile=6),
}


def preferring(name, usual_tiles):
    """Within this context, every call that a family takes runs on it."""
    schedule = SMALL_TILES[name]
    if usual_tiles:
        schedule = Schedule(schedule.strategy, family=schedule.family)
    return dispatch.default_request(Request(schedule, is_binding=False))
