"""Review at the office: the samples that stations send, and the reviews that are sent back to them."""
