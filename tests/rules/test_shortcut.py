import covstep
from support import EXAMPLES


def test_the_shortcut_reaches_the_same_model_with_fewer_fits_and_shows_what_it_skipped(tmp_path):
    plan = (
        (EXAMPLES / "pbc/search.toml").read_text().replace("[search]", "[search]\nshortcut = true")
    )
    (tmp_path / "plan.toml").write_text(plan.replace("pbc.csv", str(EXAMPLES / "pbc/pbc.csv")))
    full, short = covstep.run(EXAMPLES / "pbc/search.toml"), covstep.run(tmp_path / "plan.toml")
    assert (short.selected, short.complete) == (full.selected, True)
    assert len(short.fits) < len(full.fits)
    skipped = short.comparisons.query("decision == 'skipped'")
    assert skipped["predicted"].notna().all()
    assert skipped["statistic"].isna().all()
    last = short.comparisons.query("step == step.max()")
    assert set(last["decision"]) == {"rejected"}
    assert list(last["effect"]) == ["treatment", "age", "sex", "platelet"]
