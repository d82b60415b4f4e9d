"""What a search found: its record, its tables, and the folder that stores them."""
