"""Speed, memory and accuracy beside TRL. Run them as modules from the repository's root; see docs/benchmarks.md."""
