"""Settings: their schema, their presets and their checks. Nothing here imports torch."""
