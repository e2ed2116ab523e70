"""Finds out what a model does by running it on a few short pairs."""
