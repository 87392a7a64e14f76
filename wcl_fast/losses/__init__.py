"""Each loss once: a short formula over the engine's row reductions."""
