"""What a rank does so that a failure costs little. docs/recovery.md describes it."""
