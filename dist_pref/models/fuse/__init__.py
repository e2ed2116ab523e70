"""Replaces a model's modules, or whole layers, with faster code that computes the same."""
