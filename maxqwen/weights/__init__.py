"""Reads and writes weights in Hugging Face's names and layouts."""
