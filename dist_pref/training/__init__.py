"""The config, the loop and what a run writes."""
