"""Saves, snapshots, resumes, forks and rolls back a run."""
