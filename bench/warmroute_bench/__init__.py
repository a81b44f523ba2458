"""Simulated workers, workloads, benchmarks and the demo."""
