"""A loss, its hand-derived gradient and an optimizer. Name them after `--plugin plugin.py`."""

import jax
import jax.numpy as jnp
import optax


def sigmoid_loss(z, y):
    """The probability given to the wrong class. It is bounded, so no one label can dominate."""
    return y * jax.nn.sigmoid(-z) + (1 - y) * jax.nn.sigmoid(z)


def sigmoid_loss_gradient(theta, X, y, *, l2):
    z = theta[0] + X @ theta[1:]
    slopes = (1 - 2 * y) * jax.nn.sigmoid(z) * jax.nn.sigmoid(-z) / len(y)
    return jnp.append(slopes.sum(), X.T @ slopes + l2 * theta[1:])


def unit_steps(learning_rate=0.5, decay=0.97):
    """Steps along the gradient whose lengths shrink geometrically, however flat the cost is."""

    def update(gradient, length, theta=None):
        return -length * gradient / (jnp.linalg.norm(gradient) + 1e-30), length * decay

    return optax.GradientTransformation(
        lambda theta: jnp.asarray(learning_rate, theta.dtype), update
    )
