"""The optimizers that each worker runs."""
