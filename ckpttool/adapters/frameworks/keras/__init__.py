"""Keras's files, names and logs."""
