"""The values that pass between layers: classes, segments and masks."""
