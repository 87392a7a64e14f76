"""Checking, timing and tuning the losses on the user's own device."""
