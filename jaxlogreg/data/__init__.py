"""From a file to a table to a numeric matrix, without JAX."""
