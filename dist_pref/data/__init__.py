"""From files to batches: `read`, then `tokenize`, then `batch`."""
