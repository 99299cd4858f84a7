"""Time the product beside its rivals: `python -m benchmarks --help`."""
