"""Torch modules that hold a group's agents on a leading axis, so one product serves them all."""
