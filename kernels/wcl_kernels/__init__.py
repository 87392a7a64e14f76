"""Triton kernels for sweeps over all pairs of rows. Importing the package, or `sweep`, does not load Triton."""
