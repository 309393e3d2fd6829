"""`kvq check`: the engine's own start-up, on a simulated GPU, until its cache is sized."""
