"""Guesses that hold for any framework: roles, progress, file names, vocabulary and logs."""
