"""Time jaxlogreg against its peers, and write the tables and a figure."""

import argparse
import os
import platform
import sys
from importlib.metadata import distributions
from pathlib import Path

from experiments.benchmark import accelerator, output, referee, workloads
from experiments.benchmark.limits import LIMITS

LIBRARIES = ("jax", "optax", "numpy", "scipy", "scikit-learn", "glum", "skglm", "torch")


def parse():
    names = [*workloads.TARGETS, *LIMITS]
    parser = argparse.ArgumentParser(prog="python -m experiments.benchmark", description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=names, default=names, metavar="NAME", help=", ".join(names))
    add("--size", choices=["full", "gpu"], default="full", help="gpu: the rows for a large card")
    add("--quick", action="store_true", help="tiny data and one peer, to check correctness only")
    add("--device", choices=["cpu", "gpu"], default="cpu")
    add("--data", type=Path, help="a folder with LIBSVM's a9a and news20.bz2")
    add("--turns", type=int, default=5, help="timed calls after the first")
    add("--seed", type=int, default=0, help="of the synthetic data")
    add("--out", type=Path, default=Path("runs/benchmark"))
    return parser.parse_args()


def race(name, options):
    print(f"{name} ...", file=sys.stderr)
    work = workloads.make(name, options.quick, options.data, options.seed)
    results = referee.race(work, options.device, options.turns, 1 if options.quick else None)
    if not results[0].error <= referee.GAP:
        raise SystemExit(f"{name}: jaxlogreg's J is off by {results[0].error:.1e}")
    runs = len(work.rates or work.l2) * (work.folds or 1)
    size = referee.stored_bytes(work.X)
    row = output.Row(name, results, runs, referee.read_time(size), size / 1e6)
    print(f"  jaxlogreg: {results[0].seconds:.3g} s, or {row.ratio:.2f}x", file=sys.stderr)
    return row


def save(parts, folder):
    text = "\n\n".join(parts) + "\n"
    (folder / "benchmark.md").write_text(text)
    return text


def main():
    options = parse()
    options.out.mkdir(parents=True, exist_ok=True)
    found = {d.name: d.version for d in distributions()}
    versions = ", ".join(f"{name} {found[name]}" for name in LIBRARIES if name in found)
    machine = f"{platform.machine()}, {os.cpu_count()} cores, device {options.device}"
    parts = [f"{machine}; Python {platform.python_version()}, {versions}."]
    shared = options.quick, options.device, options.turns
    if options.size == "gpu":
        parts += accelerator.measure(*shared)
    else:
        absent = [] if options.data else [name for name in options.only if name in workloads.FILES]
        names = [name for name in options.only if name not in [*LIMITS, *absent]]
        rows = []
        for name in names:  # Each row is saved as it ends, since all of them take long.
            rows.append(race(name, options))
            parts[1:] = output.summary(rows), output.details(rows)
            output.figure(rows, options.out / "benchmark.png")
            save(parts, options.out)
        parts += [LIMITS[name](*shared) for name in options.only if name in LIMITS]
        parts += [f"Left out for want of --data: {', '.join(absent)}."] * bool(absent)
    print(save(parts, options.out))


if __name__ == "__main__":
    main()
