"""Reads labeled images in the formats that annotation tools export, and splits them."""
