"""The backends, which spread a model and its optimizer over the ranks. `base` has their interface."""
