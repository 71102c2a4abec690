"""One framework each: a module with an `ADAPTER`, or a package whose `adapter` module has one."""
