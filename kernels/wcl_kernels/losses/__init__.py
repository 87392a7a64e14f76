"""The maths of the losses, a file for each family. `wcl_kernels.maths` explains how they are written."""
