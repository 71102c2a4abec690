"""The files that torch writes, read without torch."""
