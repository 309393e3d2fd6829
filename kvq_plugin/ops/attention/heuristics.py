"""Where kvq's decode kernel is the one to use."""


def most_query_rows(head_size: int) -> int:
    """Rows = query heads per KV head x tokens. With more, the engine's kernel is the faster."""
    return 32 if head_size > 128 else 16
