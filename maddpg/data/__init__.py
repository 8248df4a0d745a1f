"""The joint replay buffer."""
