"""A run's settings, its folder, its checkpoints and its loggers."""
