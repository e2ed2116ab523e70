"""`dist-pref check`: the configured run against plain PyTorch."""
