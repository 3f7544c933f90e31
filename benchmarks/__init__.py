"""cutjit beside its peers and the floor. Run `python -m benchmarks --help` from the repository's root."""
