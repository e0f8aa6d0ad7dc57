"""Readers -> records -> checks -> augmentation -> mapper -> batches."""
