from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest

from jaxlogreg.peers import Peers
from jaxlogreg.study.teamwork import failing_together, on_first


def in_step(work, count=3):
    """What `work(peers)` returns or raises on each of `count` threads that stand for processes."""
    barrier, values = Barrier(count, timeout=20), [None] * count

    def process(index):
        def gather(value):
            values[index] = value
            barrier.wait()
            gathered = list(values)
            barrier.wait()
            return gathered

        try:
            with failing_together(Peers(index, count, gather)) as peers:
                return work(peers)
        except BaseException as error:
            return repr(error)

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(process, range(count)))


def test_the_first_process_acts_for_all():
    actors = []
    assert in_step(lambda p: on_first(p, lambda: actors.append(p.index) or "done")) == ["done"] * 3
    assert actors == [0]


@pytest.mark.parametrize("gathers_after", [0, 2])
@pytest.mark.parametrize(
    ("error", "told"),
    [
        (OSError("disk"), ValueError("process 1 stopped: disk")),
        (KeyboardInterrupt(), KeyboardInterrupt()),
    ],
)
def test_one_failure_ends_every_process(error, told, gathers_after):
    def work(peers):
        peers.sum(1)
        if peers.index == 1:
            raise error
        for _ in range(gathers_after):
            peers.sum(1)

    assert in_step(work) == [repr(told), repr(error), repr(told)]
