"""Work that outlasts the main thread."""

import subprocess
import sys

import pytest

SCRIPT = """
import sys, threading
from ckpttool.storage.threads import LastingPool

def work():
    pool = LastingPool(2)
    if sys.argv[1] == "in use":
        pool.submit(int).result()
    ready.set()
    threading.main_thread().join()
    print(pool.submit(pow, 2, 5).result(), type(pool.submit(divmod, 1, 0).exception()).__name__)

ready = threading.Event()
threading.Thread(target=work).start()
ready.wait()
"""


@pytest.mark.parametrize("pool", ["new", "in use"])
def test_a_pool_still_works_after_the_main_thread_has_ended(pool):
    done = subprocess.run([sys.executable, "-c", SCRIPT, pool], capture_output=True, text=True, timeout=60)
    assert (done.stdout, done.stderr) == ("32 ZeroDivisionError\n", "")
