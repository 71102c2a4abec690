"""Chunked work on tensor values, lazy transforms, and the pool that runs them."""
