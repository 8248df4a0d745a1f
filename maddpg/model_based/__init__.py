"""A model of the joint step, and the gradients that actors get by unrolling it."""
