"""Predictions on disk, one module for each kind of output."""
