"""Attention over a packed row, in which both answers of a pair attend to one copy of their prompt."""
