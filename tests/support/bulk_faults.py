"""Kills, interrupts and IO errors inside restores, checkpoints and imports.

`strike` starts this module as a program, with `system_faults.c` preloaded. That process opens no
store itself, so that it can fork one for each trial.
"""

import ctypes
import errno
import json
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np

from ssdcache import EmbeddingCache, Error, StoreSettings, WriteError

FAULTS = ["none", "kill", "interrupt", "error", "lasting error", "manifest error"]
WORKS = ["restore", "checkpoint", "import"]
KEYS = np.arange(300)
FLUSHED = np.full(300, 3.0)
LATEST = FLUSHED + (KEYS < 20)
NEW = {"restore": 1.0 * (KEYS < 200), "import": np.where(KEYS % 7 < 5, 9.0, LATEST)}


def preloading(folder, compiler="cc"):
    """The environment of a process whose calls can be made to fail."""
    library, source = folder / "system_faults.so", Path(__file__).with_name("system_faults.c")
    subprocess.run([compiler, "-shared", "-fPIC", "-o", library, source, "-ldl"], check=True)
    (folder / "tmp").mkdir()
    return os.environ | {"LD_PRELOAD": str(library), "TMPDIR": str(folder / "tmp")}


def strike(folder, work, faults, trials, compiler="cc"):
    """That many of each fault, spread over the work's calls. Returns how they ended."""
    command = [sys.executable, "-m", __name__, folder, work, str(trials), *faults]
    environment, root = preloading(folder, compiler), Path(__file__).parents[2]
    ended = subprocess.run(command, env=environment, cwd=root, capture_output=True, text=True)
    assert (ended.returncode, ended.stderr) == (0, ""), ended.stderr
    return json.loads(ended.stdout)


def _opened(folder, shards=3, **options):
    store = StoreSettings(shards=shards, read_threads=1)
    options |= {"dim": 4, "cache_rows": 64, "policy": "lru", "init_range": (0, 0)}
    return EmbeddingCache(folder, store=store, **options)


def _add_one(cache, keys):
    cache.lookup(keys).update(np.full((len(keys), 4), -1.0), lr=1)


def _stored(folder, **options):
    with _opened(folder, **options) as cache:
        return cache.export_rows(KEYS)[:, 0]


def _prepare(top):
    with _opened(top / "saved", shards=2) as cache:
        _add_one(cache, KEYS[:200])
    with _opened(top / "base") as cache:
        cache.import_rows(KEYS, np.full((300, 4), 2.0))


def _trial(top, work, fault, at, links):
    """Returns how the work ended, and how many calls it made."""
    system = ctypes.CDLL(None)
    system.refuse_links(0 if links else [errno.EPERM, errno.EMLINK, errno.EXDEV][at % 3])
    imported = KEYS[NEW["import"] == 9]
    cache = _opened(top / "trial/rows")
    _add_one(cache, KEYS)
    cache.flush()
    _add_one(cache, KEYS[:20])
    works = {
        "restore": lambda: cache.restore(top / "saved"),
        "checkpoint": lambda: cache.checkpoint(top / "trial/elsewhere/new"),
        "import": lambda: cache.import_rows(imported, np.full((len(imported), 4), 9.0)),
    }
    try:
        system.arm(FAULTS.index(fault), at)
        works[work]()
        ending = "returned"
        time.sleep(0.1 if fault == "interrupt" else 0)
    except KeyboardInterrupt:
        ending = "interrupted"
    except Error as error:
        ending = "failed"
        message = str(error)
        assert "/proc/" not in message, message
    calls = system.arm(0, 0)
    if ending != "failed" or work == "restore":
        try:
            cache.lookup([0])
        except WriteError:  # of RocksDB's own threads, which the work has not seen
            assert "error" in fault
            cache.flush()
    else:
        cache.flush()
    rows = cache.lookup(KEYS).values[:, 0]
    is_new = work in NEW and np.array_equal(rows, NEW[work])
    assert is_new or np.array_equal(rows, LATEST), rows
    if work == "checkpoint":
        is_new = (top / "trial/elsewhere/new").exists()
    assert is_new or ending != "returned"
    # A whole checkpoint stays if errors keep it from being taken back.
    if is_new and ending == "failed" and (work, fault) != ("checkpoint", "lasting error"):
        assert "finishes the import" in message
    _add_one(cache, KEYS[::2])
    cache.close()
    assert np.array_equal(_stored(top / "trial/rows"), rows + (KEYS % 2 == 0))
    _check_the_rest(top)
    return f"{ending}, {'new' if is_new else 'old'}", calls


def _after_a_kill(top, work):
    read = _stored(top / "trial/rows", read_only=True)
    with _opened(top / "trial/copy") as cache:
        cache.restore(top / "trial/rows")
        assert np.array_equal(cache.export_rows(KEYS)[:, 0], read)
    rows = _stored(top / "trial/rows")
    assert np.array_equal(rows, read)
    # The last update of the first 20 rows was not flushed.
    is_new = work in NEW and np.array_equal(rows[20:], NEW[work][20:])
    newest = NEW[work] if is_new else LATEST
    assert ((rows == newest) | (newest == LATEST) & (rows == FLUSHED)).all(), rows
    _check_the_rest(top)
    return f"killed, {'new' if is_new or (top / 'trial/elsewhere/new').exists() else 'old'}", 0


def _check_the_rest(top):
    for checkpoint in top.glob("trial/elsewhere/new"):
        assert np.array_equal(_stored(checkpoint), LATEST)
    assert np.array_equal(_stored(top / "saved", read_only=True), NEW["restore"])
    description = json.loads((top / "trial/rows/ssdcache.json").read_text())
    assert len(list((top / "trial/rows").iterdir())) == description["shards"] + 1
    assert not [*top.glob("trial/rows/*/*.tmp"), *Path(tempfile.gettempdir()).iterdir()]


def _forked(function, *arguments):
    """Its result; None if it was killed."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe(False)
    child = context.Process(target=lambda: theirs.send(function(*arguments)))
    child.start()
    child.join(120)
    assert child.exitcode in (0, -signal.SIGKILL), (child.exitcode, function, arguments)
    return None if child.exitcode else ours.recv()


def _run(top, work, fault, at, links):
    shutil.rmtree(top / "trial", ignore_errors=True)
    shutil.copytree(top / "base", top / "trial/rows")
    result = _forked(_trial, top, work, fault, at, links)
    assert result or fault == "kill"
    result = result or _forked(_after_a_kill, top, work)
    # If errors last, even the removal of a draft fails. The next checkpoint clears it away.
    assert fault == "lasting error" or not list(top.glob("trial/elsewhere/.*"))
    return result


def _main(top, work, trials, *faults):
    import tests.support.warm  # noqa: F401

    top, random, endings = Path(top), np.random.default_rng(0), Counter()
    _forked(_prepare, top)
    calls = [_run(top, work, "none", 0, links)[1] for links in (False, True)]
    for fault in faults:
        for trial in range(int(trials)):
            links = trial % 2
            at = int((trial + random.random()) / int(trials) * calls[links])
            endings[f"{fault}: {_run(top, work, fault, at, links)[0]}"] += 1
    print(json.dumps(endings))


if __name__ == "__main__":
    _main(*sys.argv[1:])
