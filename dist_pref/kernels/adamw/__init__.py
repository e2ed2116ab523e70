"""AdamW that computes in float32 and loses no update to bfloat16 rounding."""
