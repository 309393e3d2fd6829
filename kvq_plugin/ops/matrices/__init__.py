"""Quantising any tensor, with a scale for the whole, for each token or for each channel."""
