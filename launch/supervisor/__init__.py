"""Runs a node's ranks on torch's elastic agent, watches them, and starts them again."""
