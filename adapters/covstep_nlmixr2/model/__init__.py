"""The user's model, data and effects: read, checked and resolved."""
