"""Two limits that need no peer: growth with the rows, and the command line's start-up."""

import subprocess
import sys
import tempfile
from pathlib import Path
from time import perf_counter

import numpy as np

from jaxlogreg.data.synthetic import correlated


def growth(quick, device, turns):
    from jaxlogreg import fit

    X, y = correlated(*((5_000, 8) if quick else (1_000_000, 100)), 0.9)

    def solve(m):
        return lambda: fit(X[:m], y[:m], l2=1 / m, device=device)

    small, large = _medians([solve(len(y) // 10), solve(len(y))], turns)
    return (
        f"Ten times the rows takes {large / small:.1f} times as long "
        f"({small:.3g} s, then {large:.3g} s; the limit is 12)."
    )


def start_up(quick, device, turns):
    def command(*arguments):
        return lambda: subprocess.run([sys.executable, *arguments], check=True, capture_output=True)

    with tempfile.TemporaryDirectory() as folder:
        table, model = Path(folder, "small.csv"), Path(folder, "model.json")
        np.savetxt(table, np.column_stack(correlated(400, 4, 0.5)), fmt="%g", delimiter=",")
        fit = command("-m", "jaxlogreg", "fit", table, f"train.device={device}", "--out", model)
        imports = command("-c", "import jax, optax, pandas, sklearn")
        ours, floor = _medians([fit, imports], turns)
    return (
        f"A second `jaxlogreg fit` of a small CSV takes {ours / floor:.2f} times as long as "
        "importing jax, optax, pandas and scikit-learn "
        f"({ours:.3g} s against {floor:.3g} s; the limit is 2)."
    )


def _medians(calls, turns):
    """The median time of each call, taking turns, after a first call that is not counted."""

    def timed(call):
        began = perf_counter()
        call()
        return perf_counter() - began

    return np.median([[timed(call) for call in calls] for _ in range(1 + turns)][1:], axis=0)


LIMITS = {"growth": growth, "start-up": start_up}
