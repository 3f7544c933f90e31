"""Operands, selection, launching and the public operations."""
