"""Lazy elements: where a tensor's values come from, and how they are decoded as they are read."""
