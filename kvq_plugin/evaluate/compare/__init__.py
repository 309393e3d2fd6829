"""`kvq compare`: the same prompts against two real servers."""
