"""What a router costs: CPU, latency and memory, in front of workers that answer at once."""
