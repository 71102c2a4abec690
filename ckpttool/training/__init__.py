"""The `Checkpointer` for PyTorch training loops. torch is imported only when one is made."""
