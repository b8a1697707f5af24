"""Measures a pair of models: on a task, against the paper's formula, or on a TPU not yet rented."""
