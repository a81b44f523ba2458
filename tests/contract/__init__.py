"""What the router relies on in vLLM."""
