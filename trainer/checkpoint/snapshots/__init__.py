"""Snapshots: copies of the state in the supervisors' memory, which outlives the ranks."""
