"""The driver's repairs of a model that is worse than one nested in it, and its predictions."""

from contextlib import closing

from covstep.adapter import Effect, Fit, Prediction
from covstep.rules.effects import Space
from covstep.rules.settings import Rules
from covstep.running.driver import Driver
from covstep.running.journal import Journal
from covstep.running.workers import InlineWorker


class Scripted:
    """Gives each model its first log likelihood, and its last when asked to be thorough."""

    def __init__(self, **logliks):
        self.logliks, self.refits = logliks, []

    def fit(self, requests):
        for index, request in enumerate(requests):
            name = "".join(request.effects) or "base"
            if request.thorough:
                self.refits.append((name, "".join(sorted(request.parent.model))))
            yield index, Fit(self.logliks[name][-request.thorough], len(request.effects))

    def search(self, method="stepwise"):
        self.driver = Driver(Space([Effect(name, name) for name in "AB"]), self)
        return self.driver.run(Rules(method))


def test_a_short_fit_is_refitted_once_from_the_smaller_optimum():
    fitter = Scripted(base=[0], A=[-5, 20], B=[0.1], AB=[20.1])
    trace = fitter.search()
    assert (trace.path, trace.complete, fitter.refits) == (("+A",), True, [("A", "")])
    assert "fell short" in trace.final.retries[0]


def test_a_fit_that_stays_short_is_undecided():
    fitter = Scripted(base=[0], A=[-5, -4], B=[0.1])
    trace = fitter.search()
    assert [row.decision for row in trace.steps[0].comparisons] == ["undecided", "rejected"]
    assert (trace.complete, len(fitter.refits)) == (False, 1)


def test_revising_a_fit_that_was_used_runs_the_method_again_with_one_likelihood_a_model():
    fitter = Scripted(base=[0], A=[30], B=[1], AB=[25, 40])
    trace = fitter.search("backward")
    assert (trace.final.model, trace.complete) == ({"A", "B"}, True)
    assert {row.ratio.larger.loglik for s in trace.steps for row in s.comparisons} == {40}


def test_nothing_leaves_a_model_that_is_short_of_its_maximum():
    trace = Scripted(base=[0], A=[30], B=[24.9], AB=[25]).search("backward")
    assert (trace.path, trace.complete) == ((), False)
    assert {row.decision for row in trace.steps[0].comparisons} == {"undecided"}


def test_predictions_are_journalled_in_parts_and_kept_apart_by_their_parents_fit(tmp_path):
    asked = []

    class Guessing:
        def predict(self, effects, fit, candidates):
            asked.append("".join(candidates))
            return {name: Prediction(ord(name) / 10, 1, None) for name in candidates}

    def predictions(parent, names):
        space = Space([Effect(name, name) for name in "ABC"])
        with closing(Journal(tmp_path / "journal.sqlite")) as journal:
            driver = Driver(space, InlineWorker(Guessing()), journal, predictions_at_once=2)
            return driver.predictions(parent, names)

    predictions(Fit(0, 0), ["A", "B"])
    resumed = predictions(Fit(0, 0), ["A", "B", "C"])
    assert resumed == {n: Prediction(p, 1, None) for n, p in zip("ABC", (6.5, 6.6, 6.7))}
    predictions(Fit(1, 0), ["A", "B"])
    assert asked == ["AB", "C", "AB"]
