"""Burn's records, and its learner's folders."""
