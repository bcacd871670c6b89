"""Sizes past which data is refused at once, before it can exhaust memory. See docs/data.md."""

MAX_COLUMNS = 100_000  # of a table
MAX_SPARSE_COLUMNS = 5_000_000  # of a LIBSVM file
MAX_LEVELS = 10_000  # of one categorical column
MAX_DEGREE = 100
MAX_POLYNOMIAL_TERMS = 10_000
MAX_CELLS = 4_000_000_000  # of synthetic data
MAX_POLYNOMIAL_CELLS = 250_000_000  # rows times terms: 2 GB
