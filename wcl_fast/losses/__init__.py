"""The public functions: each checks its arguments, and picks its maths from `wcl_kernels.losses`."""
