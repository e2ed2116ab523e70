"""The head, attention, a decoder layer and AdamW, on tensors alone. Each has a Triton and a plain torch version."""
