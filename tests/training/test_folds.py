import jax
import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import KFold

import jaxreg

ROWS, LABELS = np.arange(103), np.repeat([0, 1, 2], [70, 26, 7])


@pytest.mark.parametrize("stratify", [False, True, pd.Series(list("abc")).repeat([70, 26, 7])])
def test_each_row_is_held_out_once_and_trained_on_otherwise(stratify):
    folds = jaxreg.k_fold((ROWS, LABELS), 5, key=0, stratify=stratify)
    assert folds.sizes == [21, 21, 21, 20, 20]
    assert sorted(np.concatenate([val[0] for _, val in folds])) == ROWS.tolist()
    for train, val in folds:
        assert sorted([*train[0], *val[0]]) == ROWS.tolist()
        assert (LABELS[val[0]] == val[1]).all()
    counts = np.array([np.bincount(val[1], minlength=3) for _, val in folds])
    assert (np.ptp(counts, axis=0).max() <= 1) == (stratify is not False)


def test_without_a_key_folds_equal_scikit_learns_and_keys_differ():
    folds = jaxreg.k_fold((ROWS, ROWS), 4, key=None)
    for (train, val), expected in zip(folds, KFold(4).split(ROWS), strict=True):
        np.testing.assert_equal((train[0], val[0]), expected)
    first, second = (jaxreg.k_fold((ROWS, ROWS), 4, key=key)[0][1][0] for key in (0, 1))
    assert set(first) != set(second)


def test_a_stratified_hold_out_keeps_the_classes_shares():
    [(train, val)] = jaxreg.hold_out((ROWS, LABELS[:, None]), 0.3, key=0, stratify=True)
    assert len(val[0]) == 31 and sorted([*train[0], *val[0]]) == ROWS.tolist()
    assert (abs(np.bincount(val[1][:, 0]) - 0.3 * np.bincount(LABELS)) < 1).all()


def test_bad_arguments():
    with pytest.raises(ValueError, match="only 103 rows"):
        jaxreg.k_fold((ROWS, ROWS), 104, key=0)
    with pytest.raises(ValueError, match="a class label for each"):
        jaxreg.k_fold((ROWS, ROWS / 7), 2, key=0, stratify=True)
    with pytest.raises(ValueError, match="empty"):
        jaxreg.hold_out((ROWS, ROWS), 0.001, key=0)


def test_leave_one_out_takes_memory_of_the_order_of_the_rows():
    rows = np.arange(100_000)
    folds = jaxreg.k_fold((rows, rows), len(rows), key=None)
    assert sum(x.nbytes for x in jax.tree.leaves(folds)) < 3 * rows.nbytes
    assert folds.sizes == [1] * len(rows) and len(repr(folds)) < 200
    train, val = folds[-2]
    assert val[0].tolist() == [99_998] and train[0][-2:].tolist() == [99_997, 99_999]


def test_folds_pass_through_jit():
    folds = jaxreg.k_fold((ROWS, LABELS), 3, key=0)
    np.testing.assert_equal(jax.device_get(jax.jit(list)(folds)), list(folds))


@pytest.mark.parametrize("seed", range(3))
def test_permuting_rows_with_their_labels_changes_no_fold(seed):
    rng = np.random.default_rng(seed)
    labels, order = rng.choice(list("dcba"), 103, p=[0.1, 0.4, 0.2, 0.3]), rng.permutation(103)
    folds = jaxreg.k_fold((order, order), labels[order], key=None)
    for label, (_, val) in zip("abcd", folds, strict=True):
        assert sorted(val[0]) == ROWS[labels == label].tolist()
