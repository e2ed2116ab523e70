"""Token log-probs from hidden states and a weight, without materialising the logits."""
