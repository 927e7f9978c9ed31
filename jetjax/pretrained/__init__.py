"""Weights and configs that other programs wrote, and the published models."""
