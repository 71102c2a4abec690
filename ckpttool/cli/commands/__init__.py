"""One module a command, named after it, with a `command` attribute."""
