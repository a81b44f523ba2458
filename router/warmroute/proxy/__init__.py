"""The main port: checks, forwarding and streams."""
