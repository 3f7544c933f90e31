"""A warm process that forks a child for each build, and so keeps torch's state away from the caller.

`client` runs in the caller, and `server` is the worker. The worker imports this package by its last name,
without the rest of cutjit, so imports here are relative and stay within it.
"""
