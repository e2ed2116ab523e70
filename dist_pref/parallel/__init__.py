"""The processes of a run, and reaching a model's weights under a distributed wrapper."""
