"""What release 0.4.0 stored opens whole. A failure here needs a migration, not a new archive."""

import json
import pathlib
import shutil

import flax.serialization
import numpy as np
import pytest

from tests.stored import programs
from tests.support import assert_close, assert_equal

pytestmark = pytest.mark.slow


@pytest.fixture
def stored(tmp_path):
    shutil.unpack_archive(pathlib.Path(__file__).with_name("release-0.4.0.zip"), tmp_path)
    return tmp_path


@pytest.fixture
def expected(stored):
    with np.load(stored / "expected.npz") as arrays:
        return dict(arrays)


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize("kind", ["sweep", "halving"])
def test_a_finished_folder_gives_its_own_results_and_is_not_written_to(kind, stored, expected):
    before = contents(stored)
    results = getattr(programs, kind)(checkpoint=stored / kind)
    assert_equal(results.mean("best_metric"), expected[f"{kind} score"])
    # That release sorted labelled folds by their size.
    best = expected["sweep best"][:, ::-1] if kind == "sweep" else expected["halving best"]
    assert_equal(results.outputs.best_params, best)
    assert contents(stored) == before


def test_an_unfinished_folder_goes_on_in_the_new_format(stored, expected):
    shutil.rmtree(stored / "sweep/rung0-group0-4-2")
    first, again = (programs.sweep(checkpoint=stored / "sweep") for _ in range(2))
    assert_equal(first.mean("best_metric")[:4], expected["sweep score"][:4])
    assert_close(first.mean("best_metric"), expected["sweep score"], 1e-2)
    assert_equal(again.outputs, first.outputs)
    assert json.loads((stored / "sweep/sweep.json").read_text())["format"] == 2


def test_an_edited_run_is_refused_though_the_folder_has_no_record_of_it(stored):
    def edited(hyper, *rest):
        return programs.run(hyper | {"l1": 3 * hyper["l1"]}, *rest)

    before = contents(stored)
    with pytest.raises(ValueError, match=r"results of another run: \w+ was [\d.]+ and is [\d.]+"):
        programs.sweep(edited, checkpoint=stored / "sweep")
    assert contents(stored) == before


def test_a_state_of_fit_goes_on(stored, expected):
    saved = (stored / "state.msgpack").read_bytes()
    state = flax.serialization.from_bytes(programs.fit(None, 0).state, saved)
    assert_equal(flax.serialization.to_state_dict(state), flax.serialization.msgpack_restore(saved))
    assert_close(programs.fit(state, 8).params, expected["fit"], 1e-3)
