"""Turns a prompt and its answers into token ids."""
