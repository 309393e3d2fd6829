"""The read-only HTTP endpoint and its page, over a status snapshot."""
