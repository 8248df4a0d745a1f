"""What the algorithms are made of: the gradient step, and the parts that their losses call."""
