"""The shared parts of the web UI: server, authentication, and the review, image and season views."""
