"""Errors, files, spaces and checked settings. Nothing here imports the rest of the package."""
