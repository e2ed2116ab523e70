"""Where a step runs: devices, precision, gradient reduction and the optimizer step."""
