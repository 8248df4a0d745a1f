"""Evaluating saved policies."""
