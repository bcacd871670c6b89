"""Settings and arrays in, one compiled loop, a Fit out."""
