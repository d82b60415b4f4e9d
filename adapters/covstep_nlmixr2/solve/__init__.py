"""From a model's inputs and records to its predictions.

    program     the model's lines, evaluated in NumPy, and whether they are linear
    values      the model's inputs on some records, and the doses that follow from them
    exact       linear models in closed form, on `schedule`, `flows` and `eigen`
    by_dose     the same models slowly and plainly, to decide between that and rxode2
    runge_kutta other smooth ODEs, on the `legs` of that schedule, after `hoisting`
    rxode2      any model, on records from `explicit` or `arranging`, with the limits of `steps`

The terms used here:

    input       a number that the model is given: a theta, an eta, or a slot for effects
    set         one value of every input for every subject. Many sets are solved in one call.
    period      a subject's records from its first, or from a reset, up to the next reset
    run-in      earlier doses, written out to stand in for a steady state
"""
