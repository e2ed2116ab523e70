"""Turns a prompt and two answers into token ids."""
