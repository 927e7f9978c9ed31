"""Evaluation of trained taggers: score tables, working points, comparisons and explanations."""
