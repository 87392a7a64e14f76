"""The maths of each loss, and the Triton kernels that run it.

Importing the package, `losses`, `maths`, `op`, `expression` or `problem` does not load Triton.
"""
