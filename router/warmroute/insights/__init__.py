"""Conversations, their cache breaks and what those cost. All of it runs off the request path.

Only `explain`, `helper`, `recorder`, `repeats` and `store` do I/O.
"""
