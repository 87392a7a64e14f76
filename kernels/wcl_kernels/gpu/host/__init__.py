"""Code that runs on the host: cutting a problem into tiles, compiling and launching."""
