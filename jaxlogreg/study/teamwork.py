"""Keeping the processes of a cluster in step, also when one of them fails."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from jaxlogreg.peers import Peers

T = TypeVar("T")


def on_first(peers: Peers, action: Callable[[], T]) -> T:
    """Have the first process alone do `action`, and give every process its result."""
    return peers.gather(action() if peers.index == 0 else None)[0]


@dataclass(frozen=True)
class _Failure:
    message: str
    interrupted: bool


@contextmanager
def failing_together(peers: Peers) -> Iterator[Peers]:
    """Peers whose next `gather` raises on every process once one has raised in this block.

    A process that fails takes part in that one last gather, with its error in place of a value.
    """
    all_know = False

    def gather(value: Any) -> list[Any]:
        nonlocal all_know
        all_know = True  # If the gather itself breaks, there is no telling anyone.
        values = peers.gather(value)
        for failure in values:
            if isinstance(failure, _Failure):
                raise KeyboardInterrupt if failure.interrupted else ValueError(failure.message)
        all_know = False
        return values

    try:
        yield replace(peers, gather=gather)
        gather(None)
    except (Exception, KeyboardInterrupt) as error:
        if not all_know and not isinstance(error, ConnectionError):  # which is a lost process
            message = f"process {peers.index} stopped: {error}"
            peers.gather(_Failure(message, isinstance(error, KeyboardInterrupt)))
        raise
