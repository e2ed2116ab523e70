"""Finds a dataset's rows, and reads each as a prompt and its answers."""
