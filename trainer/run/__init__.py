"""The run directory. No other code knows its files."""
