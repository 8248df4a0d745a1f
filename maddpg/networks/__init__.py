"""Networks as functions of stacked weights: one batched product serves a whole group."""
