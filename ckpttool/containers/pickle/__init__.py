"""Pickles, read as inert data."""
