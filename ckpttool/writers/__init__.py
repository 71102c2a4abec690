"""A checkpoint to one target's files, a module each."""
