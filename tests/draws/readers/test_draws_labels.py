"""Elements are selected by coordinate label, and tables by variable, as their libraries define."""

import io
import itertools
import warnings

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import rbjax as rb
from rbjax.draws.readers.samples import read_draws

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    arviz, xarray = pytest.importorskip("arviz"), pytest.importorskip("xarray")

pytestmark = pytest.mark.usefixtures("float64")

RNG = np.random.default_rng(0)
VALUES = RNG.normal(np.arange(6).reshape(3, 2), 0.1, (2, 100, 3, 2))  # [chain, draw, row, column]
SIGMA = RNG.gamma(3, size=(2, 100))
LABELS = {
    "integers": [2021, 2019, 2020],
    "permuted": [2, 0, 1],
    "negative": [-1, 0, 1],
    "floats": [0.5, 1.0, 1e-7],
    "float32": np.float32([0.1, 2, 0.3]),
    "strings": ["St. Paul's", "a, b", "c[1]"],
    "digits": ["1", "2", "0"],
    "dates": pd.to_datetime(["2020-01-01", "2020-02-01 10:30", "2021-01-01"], format="mixed"),
}


def build_dataset(labels, values=VALUES):
    variables = {"b": (("chain", "draw", "i", "j"), values), "sigma": (("chain", "draw"), SIGMA)}
    return xarray.Dataset(
        variables, {"chain": [0, 1], "draw": range(100), "i": labels, "j": [1, 2]}
    )


def read_prior(posterior, prior, psi):
    return read_draws(prior, psi, posterior=read_draws(posterior, psi)).values


@pytest.mark.parametrize("kind", LABELS)
def test_every_row_of_arviz_summary_is_selected_by_its_label(kind):
    posterior = build_dataset(LABELS[kind])
    prior = posterior.isel(i=[2, 0, 1], j=[1, 0]).transpose("draw", "j", "chain", "i")
    tree = xarray.DataTree.from_dict({"posterior": posterior, "prior": prior})
    means = arviz.summary(posterior, kind="stats", round_to="none")["mean"]
    assert len(means) == 7
    for name, expected in means.items():
        for source in tree, posterior, posterior[name.partition("[")[0]]:
            assert_allclose(read_draws(source, name).values.mean(), expected)
        assert_array_equal(read_prior(tree, tree, name), read_draws(tree, name).values)
    assert_allclose(read_prior(tree, tree, lambda draw: draw["b"][0, 1]), VALUES[..., 0, 1])


@pytest.mark.parametrize(
    ("kind", "psi", "row"),
    [
        ("dates", "b[2021-01-01,2]", 2),
        ("dates", "b[2020-02-01 10:30:00, 2]", 1),
        ("floats", "b[1, 2]", 1),
        ("float32", "b[0.3, 2]", 2),
        ("strings", "b[1, 2]", 1),
    ],
)
def test_short_labels_and_unambiguous_indices(kind, psi, row):
    assert_array_equal(read_draws(build_dataset(LABELS[kind]), psi).values, VALUES[..., row, 1])


@pytest.mark.parametrize(
    ("labels", "psi", "message"),
    [
        ([1, 2, 3], "b[0, 1]", "the labels"),
        ([1, 2, 3], "b[-1, 1]", "the labels"),
        (["a", "a", "b"], "b[a, 1]", "matches 2 elements"),
        (["a", "b", "c"], "b", r"such as 'b\[a, 1\]'"),
    ],
)
def test_invalid_subscript_raises(labels, psi, message):
    with pytest.raises(rb.InputError, match=message):
        rb.from_draws(build_dataset(labels), stats.norm(), psi)


def test_prior_with_other_labels():
    posterior, unlabelled = build_dataset([1, 2, 3]), {"b": VALUES}
    assert_array_equal(read_prior(posterior, unlabelled, "b[1, 2]"), VALUES[..., 0, 1])
    assert_array_equal(read_prior(unlabelled, posterior, "b[1, 0]"), VALUES[..., 1, 0])
    assert_array_equal(read_prior(build_wide_table(), unlabelled, "b[3,1]"), VALUES[..., 2, 0])
    with pytest.raises(rb.InputError, match="same labels"):
        read_prior(posterior, build_dataset([0, 1, 2]), "b[1, 1]")
    with pytest.raises(rb.InputError, match=r"prior has no draws of 'b\[1, 1\]'"):
        read_prior(posterior, posterior.sel(i=[2, 3]), "b[1, 1]")
    with pytest.raises(rb.InputError, match="has gaps"):
        read_prior(posterior, posterior.sel(i=[2, 3]), lambda draw: draw["b"][0, 0] > 0)


def build_wide_table():
    ids = {".chain": np.repeat([1, 2], 100), ".iteration": np.tile(np.arange(1, 101), 2)}
    elements = {
        f"b[{i + 1},{j + 1}]": VALUES[..., i, j].ravel()
        for i, j in itertools.product(range(3), range(2))
    }
    return pd.DataFrame({**ids, ".draw": np.arange(1, 201), **elements, "sigma": SIGMA.ravel()})


def build_long_table(name=".variable", value=".value"):
    return build_wide_table().melt([".chain", ".iteration", ".draw"], None, name, value)


def build_indexed_table():
    """Return the output of tidybayes' `gather_draws(fit, b[i, j], sigma)`."""
    table = build_long_table()
    parts = table[".variable"].str.extract(r"(\w+)(?:\[(\d),(\d)\])?")
    return table.assign(
        **{".variable": parts[0]}, i=parts[1].astype(float), j=parts[2].astype("Int64")
    )


def read_variable(table):
    return pd.read_csv(io.StringIO(table.to_csv()))


TABLES = {
    "wide": build_wide_table,
    "tidybayes": build_long_table,
    "index columns": build_indexed_table,
    "from a file": lambda: read_variable(build_indexed_table()),
    "constant column": lambda: build_indexed_table().assign(model="m1"),
    "column for each draw": lambda: build_long_table().assign(energy=lambda x: x[".draw"] % 3),
    "padded header": lambda: build_indexed_table().rename(columns=" {} ".format),
    "melt": lambda: build_long_table("variable", "value"),
    "unusual names": lambda: build_long_table("site", "x"),
    "ggmcmc": lambda: (
        build_long_table("Parameter", "value")
        .drop(columns=".draw")
        .rename(columns={".chain": "Chain", ".iteration": "Iteration"})
        .astype({"Parameter": "category"})
    ),
    "multi-index": lambda: build_long_table().set_index([".chain", ".iteration", ".variable"]),
    "xarray": lambda: build_dataset([1, 2, 3]).to_dataframe(),
    "spread_draws": lambda: build_dataset([1, 2, 3]).to_dataframe().reset_index(),
}


@pytest.mark.parametrize("kind", TABLES)
def test_shuffled_table_is_read_by_variable(kind):
    table = TABLES[kind]().sample(frac=1, random_state=0)
    for psi, expected in [
        ("b[3,1]", VALUES[..., 2, 0]),
        ("b[1, 2]", VALUES[..., 0, 1]),
        ("sigma", SIGMA),
        (lambda draw: draw["b[2,2]"] / draw["sigma"], VALUES[..., 1, 1] / SIGMA),
    ]:
        assert_allclose(read_draws(table, psi).values, expected, rtol=1e-6)
        assert_allclose(read_prior(table, table, psi), expected, rtol=1e-6)
    for psi in None, "b", ".value", "value", "x":
        with pytest.raises(rb.InputError):
            rb.from_draws(table, stats.norm(), psi)


def test_long_table_without_draw_numbers():
    table = build_indexed_table().drop(columns=[".iteration", ".draw"])
    assert_array_equal(read_draws(table, "b[2,1]").values, VALUES[..., 1, 0])
    values = read_draws(table.drop(columns=".chain"), lambda draw: draw["b"][1, 0]).values
    assert_allclose(values, VALUES[..., 1, 0].reshape(1, -1), rtol=1e-6)


def test_filtered_and_ragged_tables():
    table = build_indexed_table()
    for psi in None, "b", "b[2,1]":
        assert_array_equal(
            read_draws(table.query("i == 2 and j == 1"), psi).values, VALUES[..., 1, 0]
        )
    assert_array_equal(read_draws(table[:-5], "sigma").values[0], SIGMA.ravel()[:-5])
    with pytest.raises(rb.InputError, match="has gaps"):
        read_draws(table[:-5], lambda draw: draw["sigma"] > 1)
    with pytest.raises(rb.InputError, match="several rows for one draw"):
        read_draws(table.drop(columns="j"), "b[1]")


def test_discrete_variable_is_not_an_index_column():
    table = build_wide_table().assign(k=RNG.integers(3, size=200)).drop(columns=[".chain", ".draw"])
    assert_array_equal(read_draws(table, "sigma").values[0], SIGMA.ravel())
    spread = build_dataset([1, 2, 3], np.round(VALUES * 3) % 2).to_dataframe()
    assert read_draws(spread, "b[2,1]").values.shape == (2, 100)


def test_weights_follow_their_rows():
    wide = build_wide_table().assign(**{".log_weight": -SIGMA.ravel() / 9})
    table = wide.melt([".chain", ".draw", ".log_weight"]).sample(frac=1, random_state=1)
    expected = rb.from_draws(VALUES[..., 0, 0], stats.norm(), log_weights=-SIGMA / 9)
    for belief in (
        rb.from_draws(table, stats.norm(), "b[1,1]", log_weights=table[".log_weight"]),
        rb.from_draws(wide.sample(frac=1, random_state=1), stats.norm(), "b[1,1]"),
    ):
        assert_allclose(belief.log_ratio(0.1), expected.log_ratio(0.1))
