"""What a search found: its result, its tables, and the folder that stores them."""
