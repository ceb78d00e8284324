"""Slurm and Kubernetes: render, submit, inspect. None of it imports torch."""
