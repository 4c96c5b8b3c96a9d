"""Processes, meshes, device memory and XLA's settings."""
