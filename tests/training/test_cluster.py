"""Two real processes on this machine's loopback address, with two devices each."""

import json
import os
import socket
import subprocess
import sys
import time

import numpy as np
import pandas as pd
import pytest

import jaxlogreg
from jaxlogreg.training import cluster
from tests.problems import problem


@pytest.fixture
def launch(tmp_path):
    started = []

    def start_two(config):
        (tmp_path / "job.yaml").write_text(json.dumps(config))
        with socket.create_server(("127.0.0.1", 0)) as free:
            address = f"127.0.0.1:{free.getsockname()[1]}"
        environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
        environment |= {"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"}
        command = [sys.executable, "-m", "jaxlogreg", "run", "job.yaml", "train.shard=true"]
        command += ["--json", "--coordinator", address, "--processes", "2", "--process-id"]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        started.extend(
            subprocess.Popen([*command, number], cwd=tmp_path, env=environment, **pipes)
            for number in "01"
        )
        return started[-2:]

    yield start_two
    for process in started:
        process.kill()
        process.communicate()


@pytest.fixture
def data(tmp_path):
    """Sorted by class and by site, so that neither half alone knows the levels or the scales."""
    X, y = problem(203, 3)
    table = pd.DataFrame(X * [1, 10, 100], columns=list("abc")).assign(y=y).sort_values(["y", "a"])
    table.insert(0, "site", ["north"] * 30 + ["south"] * 143 + ["west"] * 30)
    table.to_parquet(tmp_path / "rows.parquet", row_group_size=50, index=False)
    return {"source": str(tmp_path / "rows.parquet"), "standardize": True}


def finish(processes):
    outputs = [process.communicate(timeout=240) for process in processes]
    assert [process.returncode for process in processes] == [0, 0], outputs
    assert outputs[1][0] == ""
    return json.loads(outputs[0][0])["runs"]


def test_two_processes_equal_one_device(launch, data, tmp_path):
    config = {
        "data": data | {"validation": 0.2},
        "model": {"l2": 0.01},
        "optimizer": {"name": "sgd", "learning_rate": {"grid": [0.1, 0.3]}},
        "train": {"batch_size": 32, "epochs": 5},
    }
    processes = launch(config)
    alone = jaxlogreg.run(config, out=tmp_path / "alone")
    exact = {"data": config["data"], "model": config["model"]}
    optimum = jaxlogreg.run(exact, out=tmp_path / "alone")[0].cost
    for run, expected in zip(finish(processes), alone, strict=True):
        assert run["cost"] == pytest.approx(expected.cost, abs=1e-10)
        assert run["validation_cost"] == pytest.approx(expected.validation_cost, abs=1e-10)
        assert run["cost"] - run["gap"] == pytest.approx(optimum, abs=1e-10)  # found by `auto`
        np.testing.assert_allclose(run["theta"], expected.theta, atol=1e-9)
    assert "cpu x 4" in (tmp_path / "runs/job/provenance.json").read_text()
    assert (tmp_path / "runs/job/report.html").exists()


def test_a_lost_process_ends_the_other_and_a_rerun_resumes(launch, data, tmp_path):
    config = {
        "data": data | {"validation": 0.2},
        "model": {"l2": 0.01},
        "optimizer": {"name": "gd", "learning_rate": 1e-9},
        "train": {"max_steps": 1e9, "record_every": 1000},
    }

    def step_of_next_checkpoint(processes, after):
        deadline = time.monotonic() + 240
        while time.monotonic() < deadline and all(p.poll() is None for p in processes):
            for file in (tmp_path / "runs/job/checkpoints").glob("*.npz"):
                with np.load(file) as saved:
                    if saved["history_cost"][-1] > 0.69 and saved["step"] != after:
                        return int(saved["step"]), saved["history_seconds"]
            time.sleep(0.1)
        raise AssertionError("no checkpoint appeared")

    first, second = processes = launch(config)
    step_of_next_checkpoint(processes, None)
    second.kill()
    errors = first.communicate(timeout=120)[1]
    assert first.returncode != 0
    # Ours if the connection breaks first, and JAX's if its heartbeat is missed first.
    assert "another process of the cluster was lost" in errors or "another task died" in errors
    assert "Traceback" not in errors

    [file] = (tmp_path / "runs/job/checkpoints").glob("*.npz")
    with np.load(file) as saved:
        step, seconds = int(saved["step"]), saved["history_seconds"]
    later, later_seconds = step_of_next_checkpoint(launch(config), step)
    assert later > step
    np.testing.assert_array_equal(later_seconds[: len(seconds)], seconds)  # No restart times alike.


def test_slurm_is_found_by_itself_and_flags_come_together(monkeypatch):
    calls = []
    monkeypatch.setattr("jax.distributed.initialize", lambda *given, **_: calls.append(given))
    cluster.join_cluster(None, None, None)
    assert not calls
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "4")
    cluster.join_cluster(None, None, None)
    assert calls == [(None, None, None)]
    with pytest.raises(ValueError, match="together"):
        cluster.join_cluster("127.0.0.1:1", None, None)
