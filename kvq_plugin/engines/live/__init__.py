"""Runs the model that an engine's worker has loaded, before it serves: to fit it, or probe it."""
