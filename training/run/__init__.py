"""A run's folder: its config, its checkpoints, its chosen model, its history and older formats."""
