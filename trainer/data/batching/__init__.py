"""Orders the samples, and cuts each global batch into the micro-batches of the ranks."""
