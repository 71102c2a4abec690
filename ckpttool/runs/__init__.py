"""Finding the checkpoints under a folder, ordering them, and joining their logs."""
