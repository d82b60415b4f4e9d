"""The terminal, figures and the report, from a result alone. No backend is named here."""
