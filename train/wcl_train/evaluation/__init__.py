"""What is done with a trained encoder: scores, analyses and embeddings."""
