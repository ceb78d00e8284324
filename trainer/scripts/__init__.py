"""Gives recovery to a training loop that is not ours: all that lies behind `attach`."""
