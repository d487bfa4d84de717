"""Threads, forks, interrupts, other processors and other installs."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from threadpoolctl import threadpool_info

import polars_rfvar as rfv
from polars_rfvar import extras

from conftest import same

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs fork or signals")
PRELUDE = "import polars as pl, polars_rfvar as rfv\nfrom conftest import *\n"


def python(script, **environment):
    command = [sys.executable, "-c", PRELUDE + script]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(
        command, cwd=Path(__file__).parent, env=os.environ | environment, **options
    )


def output(script, **environment):
    with python(script, **environment) as process:
        try:
            printed, errors = process.communicate(timeout=120)
        finally:
            process.kill()
    assert process.returncode == 0, errors
    return printed, errors


def test_one_forest_serves_many_threads(train, new):
    forest = train.rf.fit("y", n_estimators=400)
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda _: new.rf.predict_se(forest), range(32)))
    assert all(same(result, results[0]) for result in results)


def test_fits_on_many_threads_leave_blas_as_it_was(train):
    before = threadpool_info()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda rows: train[:rows].rf.fit("y", n_estimators=2), [20, 400, 200, 50]))
    assert threadpool_info() == before


@posix_only
def test_a_forked_child_fits_and_scores():
    script = """
import os, signal
rows = as_task(mixed(2000), "three classes")[0]
expected = rows.rf.predict_se(rows.rf.fit("y", n_estimators=50, n_jobs=2), n_jobs=2).rows()
if (child := os.fork()) == 0:
    signal.alarm(100)
    scored = rows.rf.predict_se(rows.rf.fit("y", n_estimators=50, n_jobs=2), n_jobs=2)
    os._exit(scored.rows() != expected)
print(os.waitpid(child, 0)[1])
"""
    assert output(script)[0].strip() == "0"


@posix_only
@pytest.mark.parametrize(
    "work",
    ["rows.rf.fit('y', n_estimators=40_000)", "rows.rf.importance_ci(forest, n_resamples=100_000)"],
)
@pytest.mark.slow
def test_ctrl_c_stops_long_work(work):
    script = f"""
import signal, threading
signal.signal(signal.SIGINT, signal.default_int_handler)
rows = numeric(20_000)
forest = rows.rf.fit("y", n_estimators=20)
rows.rf.importance_ci(forest, n_resamples=2)
threading.Timer(0.5, signal.pthread_kill, [threading.get_ident(), {int(signal.SIGINT)}]).start()
try:
    {work}
except KeyboardInterrupt:
    print("stopped", len(rows.rf.predict(forest)))
"""
    assert output(script)[0].strip() == "stopped 20000"


@pytest.mark.slow
def test_a_processor_without_wide_vectors_grows_the_same_forests(tmp_path):
    script = """
wide = mixed(700).hstack(numeric(700, 1, 60).drop("y").select(pl.all().name.prefix("w")))
for rows, options in [
    (wide, {}),
    (wide, {"splitter": "random", "max_features": 30}),
    (as_task(mixed(700), "three classes")[0], {"criterion": "entropy"}),
]:
    forest = rows.rf.fit("y", n_estimators=6, **options)
    print(forest.to_arrow()["checksum"][0], rows.rf.predict_se(forest)[:, -1].to_list())
"""
    printed, notice = output(script, NUMBA_CPU_NAME="generic", NUMBA_CACHE_DIR=str(tmp_path))
    assert printed == output(script)[0]
    assert notice.count("compiling") == 1


@pytest.mark.slow
def test_the_checked_mode_catches_each_kind_of_stray_index():
    script = """
import numpy as np
from polars_rfvar.kernels.compiler.lanes import gather, gather_records, lane_sum, load, store
from polars_rfvar.kernels.compiler.jit import kernel
from polars_rfvar.kernels.compiler.pointers import advance, raw

@kernel
def touch(items, places, how, index):
    places[0], moved = index, advance(raw(items), 4)
    if how == 0: return items[index]
    if how == 1: return moved[index - 4]
    if how == 2: moved[index - 4] = 1
    if how == 3: return lane_sum(load(raw(items), index))
    if how == 4: store(raw(items), index, 0)
    if how == 5: return lane_sum(gather(raw(items), raw(places)))
    if how == 6: return lane_sum(gather_records(raw(items), raw(places))[0])
    return 0

for how, last in enumerate([31, 31, 31, 16, 16, 31, 7]):
    for index in 0, last, last + 1, -33 if how == 0 else -1:
        try:
            touch(np.zeros(32, "i4"), np.zeros(16, "i4"), how, index)
        except IndexError:
            print(end="x")
        else:
            print(end=".")
"""
    assert output(script, POLARS_RFVAR_CHECKED="1")[0] == "..xx" * 7


@pytest.mark.slow
def test_an_install_with_nowhere_to_cache_still_works():
    script = "print(rfv.centered_kernel([0.1], [0.2], 1))"
    assert output(script, NUMBA_CACHE_LOCATOR_CLASSES="IPythonCacheLocator")[0].strip() == "[[1.]]"


def test_progress_shows_when_asked_and_not_in_a_log(train, capsys):
    rfv.fit(train, "y", n_estimators=4)
    assert "Growing" not in capsys.readouterr().err
    rfv.fit(train, "y", n_estimators=4, progress=True)
    assert "Growing trees" in capsys.readouterr().err


def test_importing_loads_no_optional_engine():
    script = "import sys; print({'duckdb', 'altair', 'pyspark', 'sklearn'} & set(sys.modules))"
    assert output(script)[0].strip() == "set()"


def test_a_missing_extra_names_its_install_command():
    with pytest.raises(ImportError, match=r'pip install "\.\[plot\]"'):
        extras.require("no_such_module", "plot")


@pytest.mark.slow
def test_an_emptied_cache_file_is_compiled_again(tmp_path):
    code = "from polars_rfvar.kernels.growing.draws import permutation; print(permutation(5, 0))"
    options = {"env": os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}, "capture_output": True}
    first = subprocess.run([sys.executable, "-c", code], check=True, **options).stdout
    assert [path.write_bytes(b"") for path in tmp_path.rglob("*.nb?")]
    assert subprocess.run([sys.executable, "-c", code], check=True, **options).stdout == first
