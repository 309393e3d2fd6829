"""FP8 and FP4 tools for training. Nothing on the serving path imports this package."""
