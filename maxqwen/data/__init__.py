"""Data sets as users have them, read as problems and conversations, and the samples and batches made from them."""
