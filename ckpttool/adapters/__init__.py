"""One framework's conventions each: which files are one checkpoint, and what is where in them."""
