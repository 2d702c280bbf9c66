"""Evaluates counters, classifiers and segmenters on labeled images."""
