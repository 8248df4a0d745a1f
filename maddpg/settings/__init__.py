"""A run's settings: their keys, how layers of them are merged, and reading them back."""
