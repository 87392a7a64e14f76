"""Which weight on the negatives helps against a shortcut: a search for each method's setting, and a comparison."""
