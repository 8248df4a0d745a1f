"""Whoever can play: a saved policy, a script, random play, a pool, or an exploring learner."""
