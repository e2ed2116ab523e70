"""DeepSpeed ZeRO, stages 1 to 3. `config`, `keys` and `weights` work without DeepSpeed installed."""
