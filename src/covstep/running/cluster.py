"""Workers on a dask cluster."""

import pickle
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from distributed import Client, KilledWorker, WorkerPlugin

from covstep.errors import InputError
from covstep.running.workers import HOSTS, Host, Remote, perform, warm_up


class _HostPlugin(WorkerPlugin):
    """Brings the problem to each worker once, also to one that joins later.

    So the workers need no disk in common.
    """

    def __init__(self, token: str, host: Host) -> None:
        self.name = token
        self._pickled = pickle.dumps(host)

    def setup(self, worker: Any) -> None:
        if self.name not in HOSTS:
            HOSTS[self.name] = pickle.loads(self._pickled)

    def teardown(self, worker: Any) -> None:
        if host := HOSTS.pop(self.name, None):
            host.close()


@contextmanager
def cluster(host: Host, scheduler: Any) -> Iterator[Remote]:
    """Workers on the cluster, for the length of the block.

    `scheduler` is an address, or a client that stays its owner's to close.
    """
    token = f"covstep-{uuid.uuid4().hex}"
    with ExitStack() as stack:
        client: Any = scheduler
        if isinstance(scheduler, str):
            try:
                client = Client(scheduler, timeout=15, set_as_default=False)  # type: ignore[no-untyped-call]
                stack.enter_context(client)
            except (OSError, ValueError) as error:
                raise InputError(f"Cannot reach a dask scheduler at {scheduler}: {error}") from None
        try:
            try:
                client.register_plugin(_HostPlugin(token, host), name=token)
            except (ImportError, AttributeError) as error:
                raise InputError(
                    f"The cluster cannot load this search: {error}. Install the same covstep for "
                    "the scheduler and every worker."
                ) from None
            # Workers that are here now are checked before any fit; later ones at their first.
            preference = {"allow_other_workers": True, "pure": False}
            checks = [
                client.submit(perform, token, warm_up, (), workers=[address], **preference)
                for address in client.nthreads()
            ]
            client.gather(checks)
            yield Remote(
                client.get_executor(pure=False),
                token,
                (KilledWorker,),
                max(1, len(checks)),
                host.problem.batch,
            )
        finally:
            with suppress(Exception):
                client.unregister_worker_plugin(token)
