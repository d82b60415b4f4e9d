"""The report: figures, the methods paragraph and the page."""
