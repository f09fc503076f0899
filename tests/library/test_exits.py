"""Programs that never close their cache."""

import signal
import subprocess
import sys

import numpy as np
import pytest

from ssdcache import EmbeddingCache
from tests.support.exhaustive import all_in_ci
from tests.support.faults import PRELUDE, in_a_process
from tests.support.stores import ROWS, filled, opened, subtract_one

CHILDREN = """
import concurrent.futures, hashlib, multiprocessing, sys, threading, time, numpy as np
from ssdcache import EmbeddingCache

def train(name):
    cache = EmbeddingCache(f"{sys.argv[1]}/{name}", dim=64, cache_rows=640)
    cache.lookup(range(500)).update(np.full((500, 64), -1.0), lr=1)

def on_a_later_thread(name):
    cache = EmbeddingCache(f"{sys.argv[1]}/{name}", dim=64, cache_rows=640)
    def later():
        threading.main_thread().join()
        cache.lookup(range(500)).update(np.full((500, 64), -1.0), lr=1)
    threading.Thread(target=later).start()
    globals()["idle"] = concurrent.futures.ThreadPoolExecutor(1)
    idle.submit(int)

def on_a_thread(name):
    concurrent.futures.ThreadPoolExecutor(1).submit(train, name).result()

def until_stopped(name, trained):
    train(name)
    trained.set()
    hashlib.pbkdf2_hmac("sha256", b"", b"", 10**9)  # one long call

if __name__ == "__main__":
    context = multiprocessing.get_context(sys.argv[2])
    for target in (train, on_a_later_thread):
        child = context.Process(target=target, args=[target.__name__])
        child.start()
        child.join()
        assert child.exitcode == 0
    with context.Pool(1) as pool:
        pool.apply(on_a_thread, ["pool"])
    trained = context.Event()
    context.Process(target=until_stopped, args=["daemon", trained], daemon=True).start()
    trained.wait()
"""


def is_trained(folder):
    with EmbeddingCache(folder, cache_rows=1) as cache:
        return (cache.export_rows(range(500)) > 0.9).all()


ENDINGS = {
    "dropped": "add_one(range(500)); del cache; import gc; gc.collect()",
    "in a step": """
        for step in cache.steps([range(500)] * 3):
            step.update(np.full((500, 64), -1.0), lr=1)
            sys.exit()
        """,
    "atexit": """
        import atexit
        atexit.register(cache.close)
        atexit.register(add_one, range(500))
        """,
    "thread": """
        def train():
            threading.main_thread().join()
            add_one(range(500))
        threading.Thread(target=train).start()
        """,
    # A daemon thread that is still reading must not make the exit an abort.
    "daemon": """
        add_one(range(500))
        def read():
            with contextlib.suppress(StateError):
                for step in cache.steps(iter(lambda: range(500, 5000), None), 4):
                    pass
        threading.Thread(target=read, daemon=True).start()
        time.sleep(0.1)
        """,
}


@pytest.mark.exhaustive(every=3)
@pytest.mark.parametrize("ending", ENDINGS)
def test_the_rows_are_saved_however_python_ends(tmp_path, ending):
    assert in_a_process(tmp_path, ENDINGS[ending]) == ""
    assert is_trained(tmp_path)


@pytest.mark.parametrize("method", all_in_ci(["fork", "forkserver", "spawn"], otherwise=["fork"]))
def test_the_children_of_multiprocessing_save_theirs(tmp_path, method):
    (tmp_path / "children.py").write_text(CHILDREN)
    command = [sys.executable, tmp_path / "children.py", tmp_path / "stores", method]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert (ended.returncode, ended.stderr) == (0, "")
    assert [is_trained(store) for store in (tmp_path / "stores").iterdir()] == [True] * 4


def test_rows_that_cannot_be_saved_are_reported_and_others_are_saved(tmp_path):
    errors = in_a_process(
        tmp_path / "full",
        """
        add_one(range(60))
        cache = EmbeddingCache(sys.argv[1] + "-small", dim=1, cache_rows=32, init_range=(0, 0))
        cache.lookup([1]).update([[-1.0]], lr=1)
        resource.setrlimit(resource.RLIMIT_FSIZE, (5000, -1))
        """,
    )
    [line] = errors.splitlines()
    assert "updates since the last flush are lost" in line and f"{tmp_path}/full/" in line
    with EmbeddingCache(tmp_path / "full-small", cache_rows=1) as cache:
        assert cache.export_rows([1]).tolist() == [[1]]


def test_handlers_from_before_the_import_can_use_the_cache_and_ctrl_c_loses_nothing(tmp_path):
    code = """if True:
        import atexit, signal, sys, time, numpy as np
        def last():
            cache.lookup(range(500)).update(np.full((500, 64), -1.0), lr=1)
            cache._engine.run_later(lambda: (time.sleep(0.2), signal.raise_signal(signal.SIGINT)))
        atexit.register(last)
        from ssdcache import EmbeddingCache
        cache = EmbeddingCache(sys.argv[1], dim=64, cache_rows=640)
        """
    ended = subprocess.run([sys.executable, "-c", code, tmp_path], capture_output=True, text=True)
    assert ended.stderr == "ssdcache: saving rows before the exit; SIGKILL gives them up\n"
    assert is_trained(tmp_path)


@pytest.mark.parametrize("handled", [False, True])
def test_sigterm_saves_and_then_kills_unless_the_program_handles_it(tmp_path, handled):
    code = f"""
if {handled}:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(3))
add_one(range(500))
if not (child := os.fork()):
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(60)
os.waitpid(child, 0)
add_one([1])
print("the child died alone", flush=True)
os.kill(os.getpid(), signal.SIGTERM)
time.sleep(60)
"""
    command = [sys.executable, "-c", PRELUDE + code, tmp_path]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=50)
    assert (ended.returncode, ended.stderr) == (3 if handled else -signal.SIGTERM, "")
    assert "alone" in ended.stdout and is_trained(tmp_path)


def test_abandoned_rows_stay_abandoned(tmp_path):
    assert in_a_process(tmp_path, "add_one(range(60)); cache.abandon()") == ""
    with EmbeddingCache(tmp_path, cache_rows=1) as cache:
        assert not list(cache.export_all())


def test_a_dropped_cache_is_saved_when_its_store_is_wanted_and_not_while_a_step_lives(tmp_path):
    subtract_one(opened(filled(tmp_path / "a")), range(10))
    step = opened(tmp_path / "a").prefetch(range(10))
    subtract_one(opened(tmp_path / "b"), [1])
    opened(tmp_path / "b").close()
    with step:
        assert np.array_equal(step.lookup(), ROWS[:10] - 1)
    del step
    opened(tmp_path / "a").close()
