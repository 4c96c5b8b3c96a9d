"""Local and bucket files, the Hugging Face hub, and the lease on a folder."""
