"""The cost model and placement. No I/O: the clock and randomness are passed in."""
