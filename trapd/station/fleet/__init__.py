"""The station's side of a roll-out: receives the office's settings and models."""
