"""Token log-probs from hidden states and a weight. Knows only tensors."""
