"""From a model's inputs and records to its predictions.

program     the model's lines, evaluated in NumPy, and whether they are linear
regimen     the dosing columns, with NONMEM's meaning
values      the model's inputs on some records, and the doses that follow from them
exact       linear models in closed form, on `schedule` and `flows`
by_dose     the same models slowly and plainly, to decide between the two solvers
rxode2      any model, on records from `explicit` or `arranging`, with the limits of `steps`
"""
