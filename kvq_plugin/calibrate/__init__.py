"""Collects statistics from a transformers model, fits a Profile to them, and verifies it."""
