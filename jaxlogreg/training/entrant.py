"""One run as Python sees it: how it starts, and what has been recorded of it."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jaxlogreg.training.loop import Code, Member

Arrays = dict[str, np.ndarray]


@dataclass(eq=False)
class Entrant:
    index: int
    member: Member
    theta: np.ndarray
    key: np.ndarray
    saved: Arrays | None = None  # a checkpoint to go on from
    records: list[Arrays] = field(default_factory=list)  # a piece of the history for each chunk
    point: Any = None
    code: Code = Code.RUNNING
    passes: float = 0.0  # so far, which may be beyond `point`
    seconds: float = 0.0  # likewise; NaN once it has trained with others

    def record(self, log: Arrays, passes: float, seconds: float) -> None:
        """Add a chunk that ended at `passes`. Its `seconds` are spread in proportion to passes."""
        clock = (self.passes, passes), (self.seconds, self.seconds + seconds)
        self.records.append(log | {"seconds": np.interp(log["passes"], *clock)})
        self.passes, self.seconds = passes, self.seconds + seconds

    def history(self) -> Arrays:
        """What was recorded, and the point where the run ended."""
        last = self.point._asdict() | {"seconds": self.seconds}
        return _joined([*self.records, {name: np.array([x]) for name, x in last.items()}])

    def checkpoint(self, step: int, leaves: list[np.ndarray]) -> Arrays:
        """All that it needs to go on exactly as it would have. `leaves` are the loop's state."""
        return (
            {"step": np.array(step), "spent": np.array([self.passes, self.seconds])}
            | {f"leaf_{number}": leaf for number, leaf in enumerate(leaves)}
            | {f"history_{name}": values for name, values in _joined(self.records).items()}
        )

    def saved_leaves(self) -> list[np.ndarray]:
        saved = self.saved or {}
        return [saved[f"leaf_{n}"] for n in range(sum(name.startswith("leaf_") for name in saved))]

    def restore(self) -> int:
        """Take up the checkpoint's records, and return its step."""
        assert self.saved
        saved, self.saved = self.saved, None
        self.records = [{k.removeprefix("history_"): saved[k] for k in saved if "history_" in k}]
        self.passes, self.seconds = saved["spent"]
        return int(saved["step"])


def _joined(records: list[Arrays]) -> Arrays:
    """Each step once: a run that ends before its batch does repeats its last point in the log."""
    joined = {name: np.concatenate([record[name] for record in records]) for name in records[0]}
    kept = np.unique(joined["step"], return_index=True)[1]
    return {name: values[kept] for name, values in joined.items()}


def random_key(seed: int, purpose: str) -> np.ndarray:
    """A JAX key for each use of a seed, made without touching a device."""
    return np.random.SeedSequence([seed, *purpose.encode()]).generate_state(2)
