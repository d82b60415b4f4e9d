"""The user's model and data: read, checked and resolved."""
