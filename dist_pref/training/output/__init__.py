"""What a run writes to `output_dir` and to trackers."""
