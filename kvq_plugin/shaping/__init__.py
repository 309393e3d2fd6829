"""How Q and K are transformed before they are rounded: the tables, the op and its reference."""
