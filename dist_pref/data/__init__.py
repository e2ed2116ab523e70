"""From files to batches: formats, tokenising, truncation, layout and order."""
