"""Speed and memory, each measured beside something to compare it with."""
