"""Expressions in columns, with the meaning that they have in R.

syntax (text to tree) -> dialect (Python's spellings to R's) -> expression (names to columns, and
evaluation over the table in functions). Nothing is ever run as code.
"""
