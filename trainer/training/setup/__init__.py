"""Builds a run from its config: the data, the model, the checks and the strategy."""
