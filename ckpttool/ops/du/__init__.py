"""`du`: where the space is, and what could be freed."""
