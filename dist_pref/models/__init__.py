"""Loads a model, plans how it will run, and scores batches with it. Start at `prepare.py`."""
