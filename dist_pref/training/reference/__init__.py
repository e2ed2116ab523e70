"""The reference model, and the scores that it has given."""
