"""The counting logic, from detections to a night's estimate and alerts. Pure functions, with no I/O."""
