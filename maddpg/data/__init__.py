"""Experience: trajectories as they are collected, and the joint replay that keeps them."""
