"""Turns a command line and YAML files into a `trainer.config.Config`, without torch."""
