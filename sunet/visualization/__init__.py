"""Segments drawn over pictures."""
