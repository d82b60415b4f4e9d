"""From a model's inputs and records to its predictions.

program     the model's lines, evaluated in NumPy, and whether they are linear
regimen     the dosing columns, with NONMEM's meaning
exact       linear models in closed form, on `schedule` and `flows`
rxode2      any model, on records that `arranging` puts in a form that rxode2 reads rightly
agreement   holds the two against each other, with `by_dose` to decide between them
"""
