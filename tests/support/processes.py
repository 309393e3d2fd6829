"""Runs a test in a process of its own, forked from one that has imported a slow module."""

import functools
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from unittest import mock


def forked_after_importing(module):
    def decorate(test):
        @functools.wraps(test)
        def run(**fixtures):
            import cloudpickle

            cloudpickle.register_pickle_by_value(sys.modules[test.__module__])
            context = multiprocessing.get_context("forkserver")
            context.set_forkserver_preload([module])
            call = cloudpickle.dumps(functools.partial(test, **fixtures))
            with (
                mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(sys.path)),
                ProcessPoolExecutor(1, context) as pool,
            ):
                pool.submit(_call, call).result()

        return run

    return decorate


def _call(pickled):
    import cloudpickle

    for name in [name for name in os.environ if name.startswith("KVQ_")]:
        del os.environ[name]  # They are of whichever test came first.
    os.environ["KVQ_PROFILE"] = "none"
    cloudpickle.loads(pickled)()
