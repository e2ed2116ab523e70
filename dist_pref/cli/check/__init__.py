"""`dist-pref check`: one step of the configured run, compared with plain PyTorch."""
