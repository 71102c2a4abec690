"""`convert`, `average` and `best --out`: the commands that write a checkpoint."""
