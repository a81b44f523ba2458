"""`--processes`: replicas on one machine that share a port, under a parent that speaks for all."""
