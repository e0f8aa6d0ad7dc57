"""Bottom-up networks: an image in, features at strides 4 to 32 out."""
