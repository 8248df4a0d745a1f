"""Learners, and the other players that can take a team."""
