"""A real dask scheduler and two worker processes on loopback."""

import os
import signal

import pandas as pd
import pytest
from distributed import Client, LocalCluster

import covstep
from covstep.running import workers
from covstep_mixedlm import fitter
from support import EXAMPLES, contents, overlap_plan


@pytest.fixture
def client():
    options = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": None}
    with LocalCluster(host="127.0.0.1", **options) as cluster, Client(cluster) as client:
        yield client


class Killer:
    """In the middle of the first step, removes the data file and kills one worker."""

    def __init__(self, client, data=None):
        self.pid, self.data, self.fits = min(client.run(os.getpid).values()), data, 0

    @covstep.hookimpl
    def covstep_fit_finished(self):
        self.fits += 1
        if self.fits == 2:
            os.kill(self.pid, signal.SIGKILL)
            if self.data:
                self.data.unlink()


def test_mixedlm_survives_a_killed_worker_and_refuses_another_version(client, tmp_path):
    plan = overlap_plan(tmp_path)
    covstep.run(plan, tmp_path / "here", report=False)
    killer, address = Killer(client, tmp_path / "data.csv"), client.scheduler.address
    covstep.run(plan, tmp_path / "there", scheduler=address, observers=[killer], report=False)
    assert killer.fits > 2
    assert contents(tmp_path / "there") == contents(tmp_path / "here")

    client.wait_for_workers(2)
    assert set(client.run(lambda: len(workers.HOSTS)).values()) == {0}
    odd_one = list(client.nthreads())[:1]
    client.run(lambda: fitter.VERSIONS.update({"covstep mixedlm fitter": "0"}), workers=odd_one)
    with pytest.raises(covstep.InputError, match="has covstep mixedlm fitter 0, but the search"):
        covstep.run(overlap_plan(tmp_path), scheduler=client)


def test_an_address_that_is_no_scheduler_is_bad_input():
    with pytest.raises(covstep.InputError, match="Cannot reach"):
        covstep.run(EXAMPLES / "overlap/search.toml", scheduler="nonsense://127.0.0.1:1")


@pytest.mark.r
def test_nlmixr2_survives_a_killed_worker(client):
    folder = EXAMPLES / "phenobarbital"
    arguments = (
        folder / "model.R",
        folder / "pheno.csv",
        ["v~power(WT)", "cl~power(WT)", "v~linear(APGR)"],
    )
    killer = Killer(client)
    there = covstep.search(*arguments, scheduler=client, observers=[killer])
    assert killer.fits > 2
    assert there.complete
    pd.testing.assert_frame_equal(
        there.fits, covstep.search(*arguments, jobs=1).fits, check_exact=True
    )
