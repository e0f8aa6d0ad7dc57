"""Weights on disk: our own checkpoints, and pretrained files from elsewhere."""
