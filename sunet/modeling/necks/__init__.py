"""Feature pyramids over a bottom-up network."""
