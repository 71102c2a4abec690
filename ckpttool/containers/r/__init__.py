"""R's serialization format, and the torch files that are written in it."""
