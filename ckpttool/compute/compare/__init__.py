"""Comparing tensors by value."""
