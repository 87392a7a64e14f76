"""Networks, their training loop, and the folder that a run lives in."""
