"""Reaching a model's parts from inside a distributed wrapper."""
