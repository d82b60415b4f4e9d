"""Expressions in columns, with the meaning that they have in R. Nothing is ever run as code.

syntax          from text to a tree, and back
dialect         NumPy's and patsy's spellings, rewritten as R's
spelling_out    what R would take from a column's type or a fit, written into the tree
expression      binds names to a table's columns, and evaluates the tree
vectors         R's values, on which `operators`, `functions`, `factors` and `bases` work
"""
