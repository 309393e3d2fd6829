"""Text generation through a paged FP8 cache, with transformers in place of an engine."""
