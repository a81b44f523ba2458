"""An agent harness that makes the usual mistakes on demand, for the demo and to score insights."""
