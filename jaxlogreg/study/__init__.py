"""Config files, the run directory and the saved model."""
