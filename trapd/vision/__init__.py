"""Inference: from an image to classified detections, and checks of the image's quality."""
