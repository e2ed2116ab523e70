"""Splits the pairs into steps and micro-batches, and lays each one out for the model."""
