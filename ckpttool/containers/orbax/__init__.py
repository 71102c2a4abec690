"""The encodings under an Orbax tree: a key-value store, zarr arrays in it, and zstd frames."""
