"""The runtimes that can run a trained network."""
