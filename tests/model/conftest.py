import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from jaxlogreg.peers import Peers


@pytest.fixture
def together():
    """Run `work(peers)` in threads that stand for processes, and give each one's answer."""

    def run(work, count=3):
        barrier, board = threading.Barrier(count, timeout=60), [None] * count

        def member(index):
            def gather(value):
                board[index] = value
                barrier.wait()
                values = list(board)
                barrier.wait()
                return values

            return work(Peers(index, count, gather))

        with ThreadPoolExecutor(count) as pool:
            return list(pool.map(member, range(count)))

    return run
