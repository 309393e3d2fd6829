"""Measures what a quantised cache costs a model."""
