"""A decoder layer as one autograd node, and its parts."""
