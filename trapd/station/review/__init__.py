"""Presents counted insects to technicians, and validates their corrections."""
