"""Reads and writes files on the local disk, in buckets and on the Hugging Face hub."""
