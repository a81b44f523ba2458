"""A prefix-aware load-balancing router for vLLM clusters."""
