"""Short convolutions and linear recurrences over a packed row. Each answer continues from its prompt's state."""
