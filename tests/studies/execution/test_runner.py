"""Devices, processes and checkpoints do not change a study's result."""

import errno
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from study_script import REPLICATE_COUNT, build_simulation

import rbjax as rb
from rbjax.studies.execution.job import Job

SCRIPT = Path(__file__).with_name("study_script.py")


@pytest.fixture(scope="module")
def simulation():
    return build_simulation()


@pytest.fixture(scope="module")
def expected(simulation):
    return simulation.run(REPLICATE_COUNT, 7, keep=True)


@pytest.fixture
def start_script():
    children = []
    paths = [str(Path(rb.__file__).parents[1]), os.environ.get("PYTHONPATH", "")]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(paths)}

    def start_process(*arguments):
        command = [sys.executable, SCRIPT, *map(str, arguments)]
        children.append(subprocess.Popen(command, env=environment))
        return children[-1]

    yield start_process
    for child in children:
        child.kill()
        child.wait()


@pytest.fixture
def block_starts(monkeypatch):
    """The first replicate of each block that is computed."""
    starts, compute_block = [], Job.compute_block

    def record_start(self, start, *arguments):
        starts.append(start)
        return compute_block(self, start, *arguments)

    monkeypatch.setattr(Job, "compute_block", record_start)
    return starts


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def test_means_and_errors_are_those_of_the_values(expected):
    for values, mean, stderr in zip(expected.values, expected.mean, expected.stderr, strict=True):
        assert mean == pytest.approx(values.mean(), abs=1e-12)
        assert stderr == pytest.approx(values.std(ddof=1) / REPLICATE_COUNT**0.5, rel=1e-10)
    assert len(np.unique(expected.values[1])) == REPLICATE_COUNT
    # The mean of log RB at the truth is the mutual information.
    assert abs(expected.mean[0] - np.log(3) / 2) < 4 * expected.stderr[0]


def test_a_replicate_depends_only_on_the_key_and_its_index(expected):
    short = build_simulation(chunk=37).run(1000, 7, keep=True)
    np.testing.assert_allclose(short.values, np.array(expected.values)[:, :1000], atol=1e-9)


def test_another_key_compiles_nothing(simulation, expected, compilations):
    assert simulation.run(REPLICATE_COUNT, 8).mean[0] != expected.mean[0]
    assert not compilations


def test_two_processes_of_two_devices_agree_with_one(start_script, expected, tmp_path):
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = listener.getsockname()[1]
    options = "--devices", 2, "--checkpoint", tmp_path / "saved"
    processes = [
        start_script(tmp_path / f"{rank}.npz", *options, "--process", rank, port) for rank in (0, 1)
    ]
    assert [child.wait(300) for child in processes] == [0, 0]
    for rank in (0, 1):
        actual = np.load(tmp_path / f"{rank}.npz")
        assert actual["devices"] == 4
        np.testing.assert_allclose(actual["values"], expected.values, atol=1e-9)
        np.testing.assert_allclose(actual["mean"], expected.mean, atol=1e-12)


def test_a_run_killed_on_four_devices_resumes_on_one(
    start_script, simulation, expected, block_starts, tmp_path
):
    child = start_script(
        tmp_path / "never.npz", "--devices", 4, "--checkpoint", tmp_path, "--block"
    )
    deadline = time.monotonic() + 300
    while not list(tmp_path.glob("*-*.part")):
        assert child.poll() is None and time.monotonic() < deadline
        time.sleep(0.05)
    child.send_signal(signal.SIGKILL)
    assert child.wait() == -signal.SIGKILL
    resumed = simulation.run(REPLICATE_COUNT, 7, keep=True, checkpoint=tmp_path)
    assert block_starts == [2**16, 2**17, 3 * 2**16]
    # Draws and scores can differ in the last digits between devices.
    np.testing.assert_allclose(resumed.values, expected.values, rtol=0, atol=1e-12)
    np.testing.assert_allclose(
        [resumed.mean, resumed.stderr], [expected.mean, expected.stderr], 1e-13
    )


def test_a_full_disk_loses_nothing_that_was_saved(simulation, expected, block_starts, tmp_path):
    def fail_after_first_block(descriptor):
        if len(block_starts) > 1:
            raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.MonkeyPatch.context() as patch, pytest.raises(rb.CheckpointError, match="No space"):
        patch.setattr(os, "fsync", fail_after_first_block)
        simulation.run(REPLICATE_COUNT, 7, checkpoint=tmp_path, save_every=0)
    assert all(name.endswith(".part") for name in read_files(tmp_path))
    block_starts.clear()
    assert simulation.run(REPLICATE_COUNT, 7, checkpoint=tmp_path).mean == expected.mean
    assert block_starts == [2**16, 2**17, 3 * 2**16]


@pytest.fixture(scope="module")
def finished_directory(simulation, tmp_path_factory):
    directory = tmp_path_factory.mktemp("finished")
    simulation.run(REPLICATE_COUNT, 7, checkpoint=directory, save_every=0)
    return directory


@pytest.mark.parametrize(
    "corrupt, message",
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-9]), "damaged"),
        (lambda path: path.write_bytes(b""), "damaged"),
        (
            lambda path: path.write_bytes(path.read_bytes().replace(b"y 2 ", b"y 3 ", 1)),
            "version 3",
        ),
        (lambda path: path.unlink(), "missing"),
    ],
)
def test_a_damaged_checkpoint_is_rejected_and_unmodified(
    simulation, finished_directory, tmp_path, corrupt, message
):
    directory = shutil.copytree(finished_directory, tmp_path / "copy")
    corrupt(sorted(directory.glob("*-*.part"))[1])
    before = read_files(directory)
    with pytest.raises(rb.CheckpointError, match=message):
        simulation.run(REPLICATE_COUNT, 7, checkpoint=directory)
    assert read_files(directory) == before


def test_another_studys_checkpoint_is_rejected_and_unmodified(simulation, finished_directory):
    before = read_files(finished_directory)
    others = (
        (simulation, REPLICATE_COUNT, 8),
        (simulation, 100, 7),
        (build_simulation(given=1), REPLICATE_COUNT, 7),
    )
    for other, replicates, key in others:
        with pytest.raises(rb.CheckpointError, match="another study"):
            other.run(replicates, key, checkpoint=finished_directory)
    assert read_files(finished_directory) == before


def test_progress_is_shown_on_request(simulation, capsys):
    simulation.run(REPLICATE_COUNT, 7, progress=True)
    assert "100%" in capsys.readouterr().err
