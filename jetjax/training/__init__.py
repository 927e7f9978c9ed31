"""Training: splits, batches, a pure step, the pmap loop, and the results of a run."""
