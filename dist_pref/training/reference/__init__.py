"""Precomputed reference log-probs, and a reference that follows the policy."""
