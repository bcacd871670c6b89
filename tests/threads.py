"""Threads that stand for the processes of a cluster."""

import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

from jaxlogreg.peers import Peers


def among(count, work):
    """The futures of `work(peers)` for each of `count` peers."""
    barrier, posted = threading.Barrier(count, timeout=60), [None] * count

    def peers(index):
        def gather(value):
            posted[index] = pickle.dumps(value)
            barrier.wait()
            values = [pickle.loads(each) for each in posted]
            barrier.wait()
            return values

        return Peers(index, count, gather)

    with ThreadPoolExecutor(count) as pool:
        return [pool.submit(work, peers(index)) for index in range(count)]


def together(work):
    """What `work(peers)` returns for each of three peers."""
    return [future.result() for future in among(3, work)]
