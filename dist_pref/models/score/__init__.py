"""Runs a model on a batch, to get the log-probs of the answers' tokens."""
