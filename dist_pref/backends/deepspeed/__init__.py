"""DeepSpeed ZeRO, stages 1 to 3. `config` and `keys` work without DeepSpeed installed."""
