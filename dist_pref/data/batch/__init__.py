"""Splits the examples into steps and micro-batches, and lays each one out for the model."""
