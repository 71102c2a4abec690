"""One module a framework, each with an `ADAPTER`. They are found by listing this package."""
