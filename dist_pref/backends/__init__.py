"""Where a step runs: one file per backend, behind the interface in `base`."""
