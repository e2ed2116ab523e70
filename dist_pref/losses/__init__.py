"""The loss formulas and the metrics, on one number per answer. They know nothing of models or ranks."""
