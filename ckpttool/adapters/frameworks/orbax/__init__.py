"""Orbax checkpoint folders."""
