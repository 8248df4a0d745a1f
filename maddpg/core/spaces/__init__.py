"""Gymnasium spaces as rows of numbers, and back."""
