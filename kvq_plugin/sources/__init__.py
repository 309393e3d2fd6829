"""Where Q, K and V come from, and the text that produces them."""
