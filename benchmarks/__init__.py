"""Correctness and speed benchmarks against baselines. Run `python -m benchmarks`."""
