"""Effects: their forms, their terms as numbers, and reading them from the plan."""
