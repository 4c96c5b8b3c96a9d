"""What every kind of training shares: the trainer, the optimiser step, checkpoints, the run folder and its logs."""
