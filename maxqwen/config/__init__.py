"""Reads and checks a run's settings (`schema`, `reader`) and a model's `config.json` (`architecture`)."""
