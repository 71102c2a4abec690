"""Plain typed records that every other package shares."""
