"""The benchmark at its quick size: it runs, and its referee is strict. Nothing is timed."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from experiments.benchmark import accelerator, contenders, referee, workloads

SYNTHETIC = [name for name in workloads.TARGETS if name not in workloads.FILES]


@pytest.mark.parametrize("name", SYNTHETIC)
def test_we_and_the_reference_agree(name):
    work = workloads.make(name, True, None, 0)
    reference, _ = contenders.load(contenders.peers(work)[0], "cpu")(work, 1e-9)
    answers, _ = contenders.load(contenders.OURS, "cpu")(work, None)
    error = referee.scorer(work, reference)
    assert abs(error(answers)) <= 1e-9
    assert error(np.array(answers) * 1.01) > referee.GAP


def test_the_command_writes_its_table_and_figure(tmp_path):
    command = [sys.executable, "-m", "experiments.benchmark", "--quick", "--turns", "1"]
    command += ["--only", "tall-easy", "a9a", "--out", tmp_path]
    subprocess.run(command, cwd=Path(__file__).parent.parent, check=True)
    text = (tmp_path / "benchmark.md").read_text()
    assert "| tall-easy | scikit-learn newton-cholesky |" in text
    assert "Left out for want of --data: a9a" in text
    assert (tmp_path / "benchmark.png").read_bytes().startswith(b"\x89PNG")


def test_the_gpu_rows_run_on_any_device():
    one_pass, against_jax, *_ = accelerator.measure(True, "cpu", 1)
    assert one_pass.startswith("On cpu")
    assert "JAX loop" in against_jax
