"""The write path: it stores sweeps, ticks and reviews, and derives nights, alerts and messages from them."""
