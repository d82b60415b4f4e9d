"""The tests that judge an effect. A new one is a file here, and a line in `TESTS`."""

from covstep.rules.settings import Rules
from covstep.rules.tests.chi_square import ChiSquareTest
from covstep.rules.tests.criterion import Criterion
from covstep.rules.tests.f_test import FTest
from covstep.rules.tests.simulated import SimulatedTest
from covstep.rules.tests.test import Test

TESTS: dict[str, type[Test]] = {
    "auto": FTest,
    "chisq": ChiSquareTest,
    "simulated": SimulatedTest,
}


def level_test(rules: Rules) -> Test:
    """The test that gives p-values, and that the screen uses."""
    return TESTS[rules.test](rules)


def step_test(rules: Rules) -> Test:
    """The test that decides which effects enter and leave."""
    test = level_test(rules)
    return Criterion(rules, test) if rules.steered else test
