"""Refits a bundle's linear heads to reviewed crops, and validates the result. It needs no torch."""
