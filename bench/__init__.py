"""Benchmarks, the compile audit, profiling and GPU qualification. They run from a checkout."""
