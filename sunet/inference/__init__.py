"""A trained model at work: pictures in, segments out."""
