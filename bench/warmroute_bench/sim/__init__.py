"""A fleet, a router and their clients, in virtual time. See docs/simulator.md."""
