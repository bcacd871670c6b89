"""log(1 + x) in a form that XLA can vectorise. On a CPU its own is six times as slow."""

import jax
from jax import Array


@jax.custom_jvp
def log1p(x: Array) -> Array:
    """For x in [0, 1], to rounding: 2 (s + s^3/3 + s^5/5 + ...) with s = x / (2 + x) <= 1/3."""
    s = x / (2 + x)
    series: Array | float = 0.0
    for power in range(33, 0, -2):
        series = series * (s * s) + 2 / power
    return s * series


# The series' own derivative is as right, but takes twice as long.
log1p.defjvps(lambda dx, _, x: dx / (1 + x))
