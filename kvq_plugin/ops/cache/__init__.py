"""Writing a quantised KV cache, and reading it back."""
