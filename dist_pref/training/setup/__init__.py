"""Everything before the first step: the backend, the inputs and the models."""
