"""Comparisons of published methods."""
