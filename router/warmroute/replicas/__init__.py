"""What routers that share a Redis tell each other."""
