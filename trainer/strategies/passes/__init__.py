"""What one forward pass computes, whichever engine runs it."""
