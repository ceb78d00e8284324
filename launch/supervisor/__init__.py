"""Runs the ranks of one node on torch's elastic agent, and restarts them."""
