"""The simulator's workloads, played over HTTP. See docs/live-benchmarks.md."""
