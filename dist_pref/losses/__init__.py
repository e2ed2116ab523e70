"""The loss formulas and the metrics, computed from sums over each answer. They know nothing of models or ranks."""
