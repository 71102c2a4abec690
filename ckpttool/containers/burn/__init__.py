"""The encodings of Burn's records."""
