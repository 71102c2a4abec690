"""The folders of our own `Checkpointer`."""
