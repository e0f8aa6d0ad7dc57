"""One module per format, each with a function from a path to a `Dataset`."""
