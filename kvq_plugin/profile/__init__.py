"""The Profile value, its file, and the other formats that hold KV scales."""
