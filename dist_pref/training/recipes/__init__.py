"""The keys of other trainers. Each is ignored, translated into our keys, or refused. Nothing here imports torch."""
