"""The head, attention, recurrences, a decoder layer and AdamW, on tensors alone: in Triton and in plain torch."""
