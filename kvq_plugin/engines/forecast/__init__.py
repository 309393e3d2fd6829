"""`kvq check`: the facts that an adapter would find, from a configuration and flags alone."""
