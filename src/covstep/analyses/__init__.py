"""What is worked out from a finished search. Each analysis is one module here."""

COMMANDS = {
    "compare": "Show where forward, backward, stepwise and best subset disagree.",
    "full": "Fit every candidate at once, beside the selected model.",
    "validate": "Cross-validate the whole search over subjects.",
    "stability": "Repeat the search on resampled subjects.",
}
"""By module: the analyses that are also a command and a function of `covstep`. Their help stands
here, so that `covstep --help` need import none of them."""
