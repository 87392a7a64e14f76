"""The torch back end: the same maths as the kernels, as PyTorch operations on tiles, on any device."""
