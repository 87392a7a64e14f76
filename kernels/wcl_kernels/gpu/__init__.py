"""The Triton back end. Each file here but `plan` holds a kernel and its launcher."""
