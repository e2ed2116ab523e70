"""Formulas on per-pair numbers, and the metrics. Knows only tensors."""

from dist_pref.losses import formulas as _formulas  # noqa: F401  (registers the built-in losses)
