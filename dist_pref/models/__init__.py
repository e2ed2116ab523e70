"""Loading models, finding and checking their head, attention for our layouts, and the reference."""
