import pytest

from covstep.testing import AdapterContract, Case
from pk_support import PHENO_MODEL, R
from support import pheno

pytestmark = pytest.mark.r


def case(frame, **model):
    plan = {
        "model": {"backend": "nlmixr2", "file": PHENO_MODEL, **model},
        "candidates": [{"effects": list(TestContract.added_parameters)}],
    }
    return Case(plan, frame.assign(band=frame["APGR"] // 4))


@pytest.mark.xdist_group("contract")
class TestContract(AdapterContract):
    base_parameters = 5
    added_parameters = {"v~power(WT)": 1, "cl~factor(band)": 2}  # noqa: RUF012

    @classmethod
    def case(cls):
        return case(pheno())

    @classmethod
    def changed_cases(cls):
        return {
            # nlmixr2's own count of observations misses this one.
            "records": case(pheno().assign(MDV=lambda d: d["MDV"].where(d.index != 1, 1))),
            "likelihood": case(pheno(), estimation="laplace"),
            "random_effects": case(pheno(), file=R / "block.R"),
        }

    @classmethod
    def failing_case(cls):
        return case(pheno(), timeout=0.001), []
