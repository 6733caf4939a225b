"""Measurements of hil, beside its peers where it has any. Run them with `python -m benchmarks`."""
