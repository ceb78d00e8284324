"""What a run tells about itself: rows, the console, logs and trackers."""
