"""Timing the losses beside their baselines."""
