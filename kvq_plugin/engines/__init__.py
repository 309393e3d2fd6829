"""Thin adapters, one per engine."""
