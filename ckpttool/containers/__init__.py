"""One encoding each, read into a tree of values and lazy tensors."""
