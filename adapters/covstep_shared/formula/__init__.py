"""Mixed-model formulas in lme4's notation: their terms, candidates and values."""
