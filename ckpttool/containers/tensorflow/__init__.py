"""TensorFlow's tensor bundle: an index, which is a LevelDB table, and data files."""
