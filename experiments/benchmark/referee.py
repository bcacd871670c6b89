"""The rules: each contender has a process of its own, must reach the optimum, and takes turns."""

import multiprocessing
import os
import pickle
import resource
import sys
import tempfile
import timeit
import warnings
from bisect import bisect_left
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from time import perf_counter, sleep

import numpy as np
from threadpoolctl import threadpool_limits

from experiments.benchmark import contenders
from experiments.benchmark.contenders import OURS

GAP = 1e-8  # how close to the optimal J an answer must be
TOLERANCES = 10 ** -np.arange(0.5, 12.5, 0.5)
HOPELESS = 3  # A peer is dropped once a call takes this many times the fastest peer's time.


@dataclass
class Result:
    name: str
    tol: float | None = None
    threads: int | None = None
    first: float = np.nan
    later: list[float] = field(default_factory=list)
    passes: float | None = None
    megabytes: float = np.nan
    error: float = np.nan  # J - J*, or for Adam the largest difference between the paths
    dropped: str | None = None

    @property
    def seconds(self):
        return float(np.median(self.later)) if self.later else np.inf


class Lane:
    """A fresh process for one contender, so that its first call and its memory are its own."""

    def __init__(self, name, device, file):
        context = multiprocessing.get_context("forkserver")
        self.pipe, far_end = context.Pipe()
        self.process = context.Process(target=_serve, args=(far_end, name, device, file))
        self.process.start()
        far_end.close()
        self.pipe.recv()

    def run(self, tol=None, threads=None, patience=None):
        """Seconds, answers, passes and peak extra megabytes, within `patience` seconds."""
        sleep(0.2)  # Idle BLAS threads of the contender before spin for a while.
        self.pipe.send((tol, threads))
        if not self.pipe.poll(patience):
            raise TimeoutError
        return self.pipe.recv()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.join()


def _serve(pipe, name, device, file):
    warnings.simplefilter("ignore")
    solve = contenders.load(name, device)
    with file.open("rb") as stream:
        work = pickle.load(stream)
    before = _peak_megabytes()
    pipe.send("ready")
    while True:
        tol, threads = pipe.recv()
        with threadpool_limits(threads):
            began = perf_counter()
            answers, passes = solve(work, tol)
            seconds = perf_counter() - began
        pipe.send((seconds, answers, passes, _peak_megabytes() - before))


def _peak_megabytes():
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / (1e6 if sys.platform == "darwin" else 1e3)


def race(work, device, turns, most_peers=None):
    """A `Result` for us, and then for each peer."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "workload")
        with file.open("wb") as stream:
            pickle.dump(work, stream, protocol=5)
        names = contenders.peers(work)[:most_peers]
        with Lane(names[0], device, file) as lane:
            error = scorer(work, lane.run(1e-9, patience=600)[1])
        results, fastest = [Result(OURS)], np.inf
        for name in names:
            result, seconds = _tune(work, name, device, file, error, HOPELESS * fastest)
            results, fastest = [*results, result], min(fastest, seconds)
            print(f"  {name}: {result.dropped or 'ready'}", file=sys.stderr)
        _take_turns([r for r in results if not r.dropped], device, file, error, turns)
    return results


def scorer(work, reference):
    if work.rates:
        return lambda paths: np.abs(np.array(paths) - reference).max()
    optimum = work.costs(reference)
    return lambda thetas: (work.costs(thetas) - optimum).max()


def _tune(work, name, device, file, error, limit):
    """The loosest tolerance at which a peer gets there, its best thread count, and its time."""
    if work.rates:
        return Result(name), np.inf
    patience, calls = min(limit + 1, 300), {}

    def arrives(place):
        calls[place] = lane.run(TOLERANCES[place], patience=patience)
        return error(calls[place][1]) <= GAP

    with Lane(name, device, file) as lane:
        if name == "skglm":
            lane.run(1e9)  # It compiles on its first call.
        try:
            # Two decades at a time, since loose calls are the quick ones; then halve the last gap.
            tight = next((place for place in range(3, len(TOLERANCES), 4) if arrives(place)), None)
            if tight is None:
                return Result(name, dropped="not there at any tolerance"), np.inf
            best = bisect_left(range(tight), True, lo=tight - 3, key=arrives)
        except TimeoutError:
            return Result(name, dropped=f"a call took over {patience:.2g} s"), np.inf
        times = {os.cpu_count(): calls[best][0]}
        with suppress(TimeoutError):
            times[1] = lane.run(TOLERANCES[best], 1, patience)[0]
    return Result(name, TOLERANCES[best], min(times, key=times.get)), min(times.values())


def _take_turns(results, device, file, error, turns):
    lanes = [Lane(result.name, device, file) for result in results]
    try:
        for turn in range(1 + turns):
            for result, lane in zip(results, lanes, strict=True):
                seconds, answers, result.passes, peak = lane.run(result.tol, result.threads)
                result.error = np.fmax(result.error, np.nan_to_num(error(answers), nan=np.inf))
                if turn:
                    result.later.append(seconds)
                else:
                    result.first, result.megabytes = seconds, peak
    finally:
        for lane in lanes:
            lane.__exit__()


def stored_bytes(X):
    return X.nbytes if isinstance(X, np.ndarray) else X.data.nbytes + X.indices.nbytes


def read_time(size):
    """The least time in which all cores read `size` bytes: the floor under a pass."""
    values = np.ones(size // 8)
    return min(timeit.repeat(lambda: values @ values, number=1, repeat=7))
