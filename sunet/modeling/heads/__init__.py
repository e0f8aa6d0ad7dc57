"""The semantic and instance branches on the pyramid."""
