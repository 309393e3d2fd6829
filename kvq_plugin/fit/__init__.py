"""Fits a profile to the Q, K and V that a source supplies. It needs only torch."""
