"""Attention over a quantised cache: decoding, the recent window and prefill."""
