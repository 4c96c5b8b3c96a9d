"""The layers. Attribute names are the Hugging Face ones, so that a weight's path is its name in a checkpoint."""
