"""The terminal, figures and the report, from a record alone. No backend is named here."""
