"""A fixed subset of `benchmarks/honesty.py`, with the benchmark's own targets."""

import importlib
from pathlib import Path

import numpy as np
import pytest

SEED = 0


@pytest.fixture
def honesty(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    return importlib.import_module("honesty")


def assert_calibrated(outcomes):
    details = [
        outcome.detail for outcome in outcomes if outcome.is_rejected or not outcome.is_covered
    ]
    assert not any(outcome.is_wrong or outcome.is_rejected for outcome in outcomes), details
    assert np.mean([outcome.is_covered for outcome in outcomes]) >= 0.95, details


def test_eager_errors_cover_the_true_errors(honesty):
    names = "normal mean", "Cauchy data", "proportion", "spike in the prior"
    names += "signal weight", "small atom", "rounded mean", "Laplace data"
    assert_calibrated(
        [outcome for name in names for outcome in honesty.run_problems(name, SEED, 6, False)]
    )


@pytest.mark.parametrize(
    "name",
    ["scattered outliers", "distant nuisance", "rare component", "censored rows"],
)
def test_unusual_rows_of_a_batch_meet_the_tolerance(honesty, name):
    assert_calibrated(honesty.run_stack(name, SEED, 0))
