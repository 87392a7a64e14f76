"""Functions that the kernels call, which run on the GPU."""
