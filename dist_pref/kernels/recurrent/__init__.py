"""Short convolutions and linear recurrences over a packed row, in which each answer goes on from its prompt's state."""
