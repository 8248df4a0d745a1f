"""Compares run folders: statistics, figures and one HTML page. Nothing here imports torch."""
