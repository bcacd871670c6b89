"""What is minimised: the losses, the objective, and the checks on both."""
