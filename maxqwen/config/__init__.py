"""Settings: the run's (`schema`, `reader`) and the model's (`architecture`)."""
