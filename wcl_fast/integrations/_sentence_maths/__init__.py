"""The formulas behind the sentence-transformers drop-ins. They need only torch, so any machine can benchmark them."""
