"""Attention over a packed row, in which all the answers to a prompt attend to one copy of it."""
