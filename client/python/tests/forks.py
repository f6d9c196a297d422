import os
import signal
import traceback
from contextlib import contextmanager

from cluster import PATIENCE_SECONDS


@contextmanager
def forked(function):
    """Runs `function` in a child beside the block, and requires that it returns."""
    if (pid := os.fork()) == 0:
        try:
            signal.alarm(PATIENCE_SECONDS)
            function()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
    try:
        yield
    finally:
        status = os.waitpid(pid, 0)[1]
    assert os.waitstatus_to_exitcode(status) == 0
