"""A file as it would be without its optimizer state: a lazy blob, spliced from the original's own bytes."""
