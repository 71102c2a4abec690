"""Megatron-LM's checkpoints in its `torch` format. Those in `torch_dist` are distributed checkpoints."""
