"""Lightning's files and logs."""
