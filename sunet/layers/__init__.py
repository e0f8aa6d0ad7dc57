"""Building blocks on tensors alone: no configs, data sets or files."""
