"""Supervised fine-tuning. `train.py` is the loop."""
