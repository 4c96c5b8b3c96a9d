"""Finds and reads the answer in a text: a row's reference solution, or a model's reply."""
