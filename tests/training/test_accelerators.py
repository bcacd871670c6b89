"""Without a GPU, what would be sent to one; with a GPU, that it agrees with the CPU."""

import re
from functools import partial

import jax
import numpy as np
import pytest
from scipy import sparse

from jaxlogreg import fit, sweep
from jaxlogreg.training import batch, loop, placement
from jaxlogreg.training.programs import Program
from tests.problems import problem

RATES = {"name": "adam", "learning_rate": {"grid": [0.01, 0.03, 0.1]}}
CASES = {
    "auto": {},
    "newton": {"optimizer": "newton"},
    "l1": {"l1": 0.01},
    "fista": {"optimizer": "fista", "l1": 0.01},
    "gd": {"optimizer": "gd", "max_steps": 50},
    "lbfgs": {"optimizer": "lbfgs"},
    "grid": {"optimizer": RATES, "max_steps": 50},
    "folds": {"folds": 3},
    "minibatches": {"optimizer": RATES, "batch_size": 64, "max_steps": 50},
}


class Captured(Exception):
    """Carries the loop and its arguments out of a fit, before anything compiles."""


def loop_of(monkeypatch, X, y, **settings):
    def capture(function, form, *arguments):
        if function is loop.advance:
            raise Captured(partial(function, form), *arguments)
        return Program(partial(jax.eval_shape, partial(function, form))), 0.0

    monkeypatch.setattr(batch, "compiled", capture)
    with pytest.raises(Captured) as captured:
        sweep(X, y, l2=0.01, **settings)
    function, *arguments = captured.value.args
    return jax.jit(function), arguments


@pytest.mark.parametrize("case", [*CASES, "sparse"])
def test_the_loop_lowers_for_cuda(case, monkeypatch):
    # Large enough that a CPU would keep it on the host, and that embedding it would show.
    X, y = problem(40_000, 20)
    monkeypatch.setattr(placement, "HOST_DENSE_ENTRIES", 0)
    monkeypatch.setattr(placement.Placement, "on_cpu", False)
    X = sparse.csr_array(X) if case == "sparse" else X
    function, arguments = loop_of(monkeypatch, X, y, dtype="float32", **CASES.get(case, {}))
    with jax.enable_x64(True), jax.default_matmul_precision("highest"):
        text = jax.export.export(function, platforms=["cuda"])(*arguments).mlir_module()
    assert "stablehlo.while" in text
    assert not re.search(r"custom_call @\w*callback|infeed|outfeed|stablehlo\.(send|recv)", text)
    assert max(map(len, re.findall(r"dense<[^>]*>", text))) < 1_000
    products = re.findall(r"stablehlo\.dot_general.*", text)
    assert products
    assert all("precision = [HIGHEST, HIGHEST]" in product for product in products)


def test_training_compiles_at_the_highest_precision():
    seen = []

    def loss(z, y):
        seen.append(jax.config.jax_default_matmul_precision)
        return (z - y) ** 2

    fit(*problem(), loss=loss, optimizer={"name": "gd", "learning_rate": 0.1}, max_steps=1)
    assert set(seen) == {"highest"}


@pytest.mark.parametrize("case", ["grid", "minibatches", "auto"])
def test_devices_exchange_sums_and_never_rows(case, monkeypatch):
    function, arguments = loop_of(monkeypatch, *problem(), shard=True, device="cpu", **CASES[case])
    with jax.enable_x64(True):
        text = function.lower(*arguments).as_text()
    assert not re.search(r"all_gather|all_to_all|collective_permute", text)
    sums = re.findall(r"all_reduce.*?\}\) : \(tensor<([\dx]*)f64>", text, flags=re.DOTALL)
    sizes = {int(np.prod([int(n) for n in shape.split("x") if n])) for shape in sums}
    assert max(sizes) == (5 * 5 if case == "auto" else 3 * 4)  # a Hessian; three runs' slopes


def test_running_out_of_memory_gives_advice(monkeypatch):
    def exhausted(*_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory\nBuffer 1:\n...")

    monkeypatch.setattr(Program, "timed", exhausted)
    with pytest.raises(MemoryError, match=r"^the device is out of memory. Try dtype: float32"):
        fit(*problem(), l2=1)


def test_a_missing_gpu_is_an_error(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    with pytest.raises(ValueError, match="no GPU"):
        fit(*problem(), device="gpu")


@pytest.mark.gpu
@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("case", CASES)
def test_a_gpu_agrees_with_the_cpu(case, classes, form):
    X, y = problem(5_000, 40, classes)
    on_gpu = sweep(form(X), y, l2=0.01, device="gpu", **CASES[case])
    on_cpu = sweep(form(X), y, l2=0.01, device="cpu", **CASES[case])
    for result, expected in zip(on_gpu, on_cpu, strict=True):
        assert (result.device[:3], expected.device) == ("gpu", "cpu")
        assert result.cost == pytest.approx(expected.cost, abs=1e-10)


@pytest.mark.gpu
def test_float32_on_a_gpu_is_not_tf32():
    X, y = problem(5_000, 256)
    settings = {"optimizer": {"name": "gd", "learning_rate": {"grid": [0.5, 1]}}, "max_steps": 1}
    single = sweep(X, y, l2=0.01, device="gpu", dtype="float32", **settings)[0]
    double = sweep(X, y, l2=0.01, device="cpu", **settings)[0]
    np.testing.assert_allclose(single.theta, double.theta, atol=2e-7)  # TF32 errs by about 1e-5.


@pytest.mark.gpu
def test_x_on_a_gpu_never_visits_the_host(monkeypatch):
    X, y = problem(5_000, 40)
    on_gpu = jax.device_put(X.astype(np.float32))
    monkeypatch.setattr(placement.RowBlocks, "__init__", None)
    _, (rows, *_) = loop_of(monkeypatch, on_gpu, y, dtype="float32")
    assert rows.X.values.unsafe_buffer_pointer() == on_gpu.unsafe_buffer_pointer()
