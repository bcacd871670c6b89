"""Failing together: a process that met bad data alone would leave the others waiting for it."""

from collections.abc import Callable
from typing import TypeVar

from jaxlogreg.peers import Peers

T = TypeVar("T")


def together(peers: Peers, work: Callable[[], T]) -> T:
    """Do `work` on this process's rows. If any process refuses its rows, all raise that error."""
    fault = None
    try:
        result = work()
    except ValueError as error:
        fault = error
    if faults := [found for found in peers.gather(fault) if found]:
        raise faults[0]
    return result
