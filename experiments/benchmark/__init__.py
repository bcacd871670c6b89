"""How fast is jaxlogreg beside its peers? Run `python -m experiments.benchmark --help`."""
