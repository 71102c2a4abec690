"""Text files that go with checkpoints: JSON, settings and tables."""
