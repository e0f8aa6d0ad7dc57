"""Fast kernels. They give the results of the plain layers that they stand in for."""
