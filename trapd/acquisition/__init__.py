"""Frame sources and cameras."""
