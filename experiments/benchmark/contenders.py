"""Everyone who competes. Each takes a workload and a tolerance, from NumPy input to NumPy output.

They return thetas, or for Adam J at every step, and the passes over X if they count them.
"""

import importlib.util
from functools import cache, partial

import numpy as np
from scipy import sparse

MANY = 100_000  # iterations, so that only the tolerance stops a peer
OURS = "jaxlogreg"


def peers(work):
    """The installed peers that can solve `work`. The first also gives the reference optimum."""
    if work.rates:
        return ["JAX loop"]
    binary, narrow = bool(work.y.max() == 1), work.X.shape[1] <= 2_000
    if work.l1:
        # liblinear is last, since it does not end at the reference's tolerance.
        names = ["glum", "skglm", "scikit-learn saga", "scikit-learn liblinear"]
    else:
        names = ["scikit-learn newton-cholesky"] * narrow + ["scikit-learn newton-cg"]
        names += ["scikit-learn lbfgs"] + ["glum"] * (binary and narrow)
        names += ["scikit-learn liblinear", "skglm"] * (binary and not work.folds)
    return [name for name in names if " " in name or importlib.util.find_spec(name)]


def load(name, device):
    """The contender's function, with its library imported, since importing is not timed."""
    if name == OURS:
        from jaxlogreg import sweep

        return partial(ours, sweep, device)
    if name == "JAX loop":
        return partial(by_hand, device, jax_loop())
    if name.startswith("scikit-learn"):
        from sklearn import linear_model

        return partial(scikit_learn, linear_model, name.split()[1])
    return partial({"glum": glum, "skglm": skglm}[name], importlib.import_module(name))


def ours(sweep, device, work, tol):
    settings = {"l2": {"grid": work.l2}, "l1": work.l1, "folds": work.folds, "device": device}
    if work.rates:
        adam = {"name": "adam", "learning_rate": {"grid": work.rates}}
        settings |= {"optimizer": adam, "max_steps": work.steps, "tol": 0}
        settings |= {"dtype": work.X.dtype.name}
    fits = sweep(work.X, work.y, **settings)
    answers = [fit.history.cost[:-1] if work.rates else fit.theta for fit in fits]
    return answers, np.mean([fit.history.passes[-1] for fit in fits])


@cache
def jax_loop():
    """What a JAX user writes: `jit` and `scan` over optax's loss, compiled once for all rates."""
    import jax
    import jax.numpy as jnp
    import optax

    @partial(jax.jit, static_argnames="steps")
    def train(X, y, l2, rate, steps):
        def cost(theta):
            losses = optax.sigmoid_binary_cross_entropy(theta[0] + X @ theta[1:], y)
            return losses.mean() + l2 / 2 * jnp.sum(theta[1:] ** 2)

        def step(carry, _):
            theta, state = carry
            value, gradient = jax.value_and_grad(cost)(theta)
            update, state = adam.update(gradient, state)
            return (optax.apply_updates(theta, update), state), value

        adam, theta = optax.adam(rate), jnp.zeros(X.shape[1] + 1, X.dtype)
        return jax.lax.scan(step, (theta, adam.init(theta)), length=steps)[1]

    return train


def by_hand(device, train, work, tol):
    import jax

    with jax.enable_x64(True), jax.default_matmul_precision("highest"):
        X, y = jax.device_put((work.X, work.y.astype(work.X.dtype)), jax.devices(device)[0])
        paths = [train(X, y, work.l2[0], rate, work.steps) for rate in work.rates]
        return [np.asarray(path) for path in paths], work.steps


def scikit_learn(linear_model, solver, work, tol):
    options = {"solver": solver, "tol": tol, "max_iter": MANY, "random_state": 0}
    if work.folds:
        splits = work.splits()
        strengths = [1 / (l2 * len(splits[0][0])) for l2 in work.l2]
        options |= {"l1_ratios": (0,), "scoring": "neg_log_loss", "use_legacy_attributes": True}
        model = linear_model.LogisticRegressionCV(Cs=strengths, cv=splits, refit=False, **options)
        paths = model.fit(work.X, work.y).coefs_paths_[1].reshape(work.folds, len(strengths), -1)
        return np.roll(paths, 1, axis=2).swapaxes(0, 1).reshape(-1, paths.shape[2]), None
    # liblinear penalises its intercept, which a large scale makes harmless.
    options |= {"intercept_scaling": 1_000 if work.l1 else 100, "l1_ratio": float(work.l1 > 0)}
    model = linear_model.LogisticRegression(C=1 / (len(work.y) * (work.l1 + work.l2[0])), **options)
    model.fit(work.X, work.y)
    return [np.vstack([model.intercept_, model.coef_.T]).squeeze()], None


def glum(glum, work, tol):
    options = {"family": "binomial", "gradient_tol": tol, "max_iter": 1_000}
    model = partial(glum.GeneralizedLinearRegressor, l1_ratio=float(work.l1 > 0), **options)
    if not work.folds:
        fitted = model(alpha=work.l1 + work.l2[0]).fit(work.X, work.y)
        return [np.r_[fitted.intercept_, fitted.coef_]], None
    paths = [
        model(alpha=work.l2, alpha_search=True).fit(work.X[rows], work.y[rows])
        for rows, _ in work.splits()
    ]
    thetas = np.array([np.c_[path.intercept_path_, path.coef_path_] for path in paths])
    return thetas.swapaxes(0, 1).reshape(-1, thetas.shape[2]), None


def skglm(skglm, work, tol):
    alpha = work.l1 + work.l2[0]
    model = skglm.GeneralizedLinearEstimator(
        skglm.datafits.Logistic(),
        skglm.penalties.L1_plus_L2(alpha, work.l1 / alpha),
        skglm.solvers.ProxNewton(tol=tol, max_iter=1_000, fit_intercept=True),
    )
    model.fit(work.X.tocsc() if sparse.issparse(work.X) else work.X, work.y)
    return [np.r_[model.intercept_, model.coef_.ravel()]], None
