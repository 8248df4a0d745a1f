"""Judging saved policies."""
