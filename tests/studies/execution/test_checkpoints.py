"""The identity of a checkpoint, failed replicates, and `rb.load`."""

import collections
import errno
import json
import os
import pickle
import shutil
import stat
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from designs import build_normal_model

import rbjax as rb
from rbjax.studies.execution.identity import Reference, find_reference_difference, select_reference

FORMAT_1 = Path(__file__).parent / "data" / "format_1"
REPLICATE_COUNT = 3000
Pair = collections.namedtuple("Pair", ["log_ratio", "is_rare"])


def build_simulation(rare_level=-4.0, failure_level=-np.inf, n=20):
    """The levels are arrays, so that all these simulations share their compiled code."""
    levels = np.array([rare_level, failure_level])

    def compute_score(belief, mu):
        log_ratio = belief.log_ratio(mu)
        rare_level, failure_level = jnp.asarray(levels)
        value = jnp.where(log_ratio < failure_level, jnp.nan, log_ratio)
        return {
            "pair": Pair(value, log_ratio < rare_level),
            "rest": [log_ratio + mu, None],
        }

    return rb.Simulation(build_normal_model(n), "mu", compute_score, given=[0.0, 1.0])


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def assert_trees_equal(actual, expected):
    jax.tree.map(np.testing.assert_array_equal, jax.tree.leaves(actual), jax.tree.leaves(expected))


@pytest.fixture(scope="module")
def simulation():
    return build_simulation()


@pytest.fixture(scope="module")
def saved(simulation, tmp_path_factory):
    directory = tmp_path_factory.mktemp("saved")
    return directory, simulation.run(REPLICATE_COUNT, keep=True, checkpoint=directory)


def test_load_returns_the_whole_study(saved):
    directory, expected = saved
    actual = rb.load(directory)
    assert str(actual) == str(expected) and actual.mean["rest"][1] is None
    assert actual.values["pair"].is_rare.shape == (REPLICATE_COUNT, 2)
    assert_trees_equal(vars(actual), vars(expected))


def test_a_score_that_differs_on_a_few_replicates_is_another_study(saved):
    directory, result = saved
    files = read_files(directory)
    level = np.sort(result.values["pair"].log_ratio, None)[result.values["pair"].is_rare.sum()]
    with pytest.raises(rb.CheckpointError, match="another study: the score"):
        build_simulation(level + 1e-6).run(REPLICATE_COUNT, keep=True, checkpoint=directory)
    assert read_files(directory) == files


def perturb(reference, belief_error, data_error=0.0, score_shift=0.0):
    """The same replicates as another machine or version would compute them."""
    noise = np.random.default_rng(1).normal(size=len(reference.indices))
    fingerprints = reference.fingerprints + noise[:, None] * [belief_error, data_error, 0]
    log_ratios = reference.scores[:, 0] + belief_error * noise + score_shift
    return Reference(reference.indices, fingerprints, np.c_[log_ratios, log_ratios > 0])


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize(
    "changes, expected",
    [
        ({"belief_error": 1e-13, "data_error": 1e-14}, None),
        ({"belief_error": 3e-3}, None),
        ({"belief_error": 3e-3, "score_shift": 0.05}, "score"),
        ({"belief_error": 1e-13, "score_shift": 1e-3}, "score"),
        ({"belief_error": 1e-13, "data_error": 1e-4}, "data"),
    ],
)
def test_numerical_error_is_tolerated_and_a_change_is_not(changes, expected):
    values = np.random.default_rng(0).normal(size=(20_000, 4))
    stored = perturb(Reference(np.arange(len(values)), values[:, :3], values[:, 3:]), 0.0)
    difference = find_reference_difference(stored, perturb(stored, **changes), 0.01)
    assert difference is None if expected is None else expected in difference


def test_a_rare_event_in_a_later_block_is_a_reference_replicate():
    indices = np.arange(70_000, 71_000)
    block = Reference(indices, np.ones((1000, 3)), 1.0 * (indices[:, None] == 70_618))
    assert 70_618 in select_reference(block).indices


def test_a_batch_is_identified_by_every_row_and_its_model(tmp_path):
    def build_batch(n):
        return rb.Batch(build_normal_model(n), "mu", lambda belief: belief.log_ratio(0.0) < -50)

    batch, means = build_batch(20), np.linspace(-1, 1, 300)
    expected = batch({"mean": means}, checkpoint=tmp_path)
    assert_trees_equal(
        batch({"mean": means * (1 + 1e-15)}, checkpoint=tmp_path).values, expected.values
    )
    assert rb.load(tmp_path).mean == 0
    with pytest.raises(rb.CheckpointError, match="data sets differ"):
        batch({"mean": means + 1e-6 * (np.arange(300) == 299)}, checkpoint=tmp_path)
    with pytest.raises(rb.CheckpointError, match="likelihood differs"):
        build_batch(20.1)({"mean": means}, checkpoint=tmp_path)


def test_a_file_system_without_directory_fsync_is_tolerated(simulation, tmp_path, monkeypatch):
    def reject_directories(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.ENOTSUP, "Operation not supported")

    monkeypatch.setattr(os, "fsync", reject_directories)
    expected = simulation.run(100, checkpoint=tmp_path)
    assert_trees_equal(rb.load(tmp_path).mean, expected.mean)


def test_many_failures_raise_with_the_partial_result(saved, tmp_path):
    log_ratios = saved[1].values["pair"].log_ratio
    simulation = build_simulation(
        rare_level=1.5, failure_level=np.sort(log_ratios, None)[60] - 1e-3
    )
    with pytest.raises(
        rb.FailedReplicatesError, match="partial_result.*score is NaN"
    ) as exception_info:
        simulation.run(REPLICATE_COUNT, keep=True, checkpoint=tmp_path)
    partial = pickle.loads(pickle.dumps(exception_info.value)).partial_result
    values = partial.values["pair"].log_ratio
    assert partial.failed >= 50 and rb.load(tmp_path).failures == partial.failures
    assert np.flatnonzero(np.isnan(values)).tolist() == sorted(partial.failures)
    np.testing.assert_allclose(partial.mean["pair"].log_ratio, np.nanmean(values, 0))


def test_one_failure_among_many_replicates_only_warns(saved):
    level = np.sort(saved[1].values["pair"].log_ratio, None)[:2].mean()
    simulation = build_simulation(rare_level=1.0, failure_level=level)
    with pytest.warns(RuntimeWarning, match="1 of 6,000 replicates failed"):
        assert simulation.run(REPLICATE_COUNT).failed == 1


@pytest.mark.parametrize("name", ["given", "scalar", "batch"])
def test_load_reads_format_1(name):
    expected = json.loads((FORMAT_1 / "expected.json").read_text())[name]
    structure = {"pair": 0, "covered": 0} if name == "given" else None
    actual = rb.load(FORMAT_1 / name, structure=structure)
    assert actual.failures == {int(i): cause for i, cause in expected.pop("failures").items()}
    for field, value in expected.items():
        if isinstance(value, dict):
            for key in structure:
                np.testing.assert_array_equal(getattr(actual, field)[key], value[key])
        else:
            np.testing.assert_array_equal(getattr(actual, field), value)
    if name == "batch":
        assert actual.stderr == pytest.approx(np.std(expected["values"], ddof=1) / 5**0.5)


def test_load_reads_an_unfinished_format_1_without_names(tmp_path):
    directory = shutil.copytree(FORMAT_1 / "given", tmp_path / "copy")
    max(directory.glob("*-*.part")).unlink()
    result, full = rb.load(directory), rb.load(FORMAT_1 / "given")
    covered, pair = result.values
    assert result.replicates == 40 and pair.shape == (14, 3, 2) and np.isnan(pair[13, 1:]).all()
    np.testing.assert_array_equal(covered[:13], full.values[0][:13])
    np.testing.assert_allclose(result.mean[1], np.nanmean(pair, 0))
    with pytest.raises(rb.InputError, match="3 leaves.*has 2"):
        rb.load(directory, structure=(0, 0, 0))


def test_format_1_is_not_resumed_or_modified(simulation, tmp_path):
    directory = shutil.copytree(FORMAT_1 / "scalar", tmp_path / "copy")
    files = read_files(directory)
    with pytest.raises(rb.CheckpointError, match=r"version 1.*rb\.load"):
        simulation.run(50, checkpoint=directory)
    assert read_files(directory) == files


def test_load_raises_for_an_invalid_path(tmp_path):
    with pytest.raises(rb.CheckpointError, match="not a checkpoint"):
        rb.load(tmp_path / "absent")
    with pytest.raises(rb.CheckpointError, match="subdirectories.*batch"):
        rb.load(FORMAT_1)
    shutil.copytree(FORMAT_1 / "given", tmp_path, dirs_exist_ok=True)
    shutil.copy(FORMAT_1 / "scalar" / "0.part", tmp_path)
    with pytest.raises(rb.CheckpointError, match="different studies"):
        rb.load(tmp_path)
    assert not (tmp_path / "absent").exists()
