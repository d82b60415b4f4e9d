from covstep.testing import AdapterContract, Case
from support import overlap


def case(frame, random="(1 | subject)"):
    model = {"backend": "mixedlm", "formula": f"response ~ week + {random}"}
    return Case({"model": model, "candidates": [{"effects": ["weight", "arm", "age"]}]}, frame)


class TestContract(AdapterContract):
    base_parameters = 4
    added_parameters = {"weight": 1, "arm": 2, "age": 1}  # noqa: RUF012

    @classmethod
    def case(cls):
        return case(overlap())

    @classmethod
    def changed_cases(cls):
        swapped = overlap().assign(response=overlap()["response"].to_numpy()[::-1])
        return {"records": case(swapped), "random_effects": case(overlap(), "(week | subject)")}

    @classmethod
    def failing_case(cls):
        return case(overlap().assign(age=lambda d: d["response"])), ["age"]
