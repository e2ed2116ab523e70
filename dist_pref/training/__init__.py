"""A run, from config to saved model. Start at `train.py`."""
