"""Bytes: ranged reads, listing, atomic commit and safe removal."""
