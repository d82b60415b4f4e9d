"""What a plan needs of its backend. A missing ability is refused before any fit."""

from collections.abc import Collection, Mapping

from covstep.adapter.fitter import ABILITIES, Ability, Predictor, Simulator, Summariser
from covstep.errors import InputError
from covstep.plan import Plan
from covstep.rules.tests import TESTS

Needs = Mapping[Ability, str]
"""By ability, what needs it, as the user would write that."""


def needs_of(plan: Plan) -> dict[Ability, str]:
    needs: dict[Ability, str] = {}
    if plan.search.shortcut:
        needs[Predictor] = "`shortcut = true`"
    if TESTS[plan.search.test].simulates:
        needs[Simulator] = f'`test = "{plan.search.test}"`'
    if plan.report.intervals != "adjusted":
        needs[Summariser] = f'`intervals = "{plan.report.intervals}"`'
    return needs


def refuse_missing(backend: str, needs: Needs, abilities: Collection[Ability]) -> None:
    for ability, asker in needs.items():
        if ability not in abilities:
            raise InputError(
                f"{asker} needs {ABILITIES[ability]}, and here the backend {backend} gives none. "
                "Do without it, or see that backend's page of the manual."
            )
