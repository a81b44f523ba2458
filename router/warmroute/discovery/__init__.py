"""Finds workers through Kubernetes or DNS, and follows them as they come and go."""
