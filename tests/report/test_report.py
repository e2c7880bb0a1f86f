import sys

import known
import matplotlib
import numpy as np
import pytest
from matplotlib import pyplot
from numpy.testing import assert_allclose
from scipy import stats

import rbjax as rb
from rbjax import regression as rg

matplotlib.use("agg")


@pytest.fixture(scope="module")
def coin():
    return rb.infer(known.coin(), np.array([13, 20]), "theta")


@pytest.fixture
def ax():
    figure, axes = pyplot.subplots()
    yield axes
    figure.canvas.draw()
    pyplot.close(figure)


def get_lines_by_label(ax):
    return {line.get_label(): np.array(line.get_data(), float) for line in ax.lines}


def test_belief_and_assessment_text(coin):
    assert "LRSE          0.65  (ratio" in str(coin)
    assert "MAP           0.56\n" in str(coin)
    assert str(coin.assess(0.2)).startswith("The data are strong evidence against theta = 0.2")
    assert "on a boundary" in str(rb.infer(known.coin(), np.array([0, 20])))


def test_digits_follow_the_scale_and_the_error():
    assert "LRSE          1000.1235 " in str(rb.infer(known.means(sd=1e3, se=0.01), 1000.123456))
    draws = np.random.default_rng(0).normal(0.594, 0.0995, 4000)
    assert "MAP           0.59\n" in str(rb.from_draws(draws, stats.norm()))


def test_name_is_escaped_in_html_and_plots(ax):
    name = r"<b>$\wrong$"
    belief = rb.infer(known.means(), 1.0, {name: None})[name]
    assert "&lt;b&gt;" in belief._repr_html_() and "<b>" not in belief._repr_html_()
    assert belief.plot(ax).get_xlabel() == name


def test_table_of_several_quantities(coin):
    table = rb.summary({"p": coin, "k": rb.from_masses([1, 2, 1], [1, 1, 6])}, at={"p": 0.5})
    ratio = stats.beta.pdf(0.5, 15, 12) / stats.beta.pdf(0.5, 2, 5)
    assert_allclose(table.loc["p", ["lrse", "map", "ratio"]], [0.65, 0.56, ratio], rtol=1e-4)
    assert table.loc["k", "lrse"] == 2 and np.isnan(table.loc["k", "ratio"])
    with pytest.raises(rb.InputError, match="quantities are"):
        rb.summary(coin, at={"q": 0})


def test_missing_extra_is_named(coin, monkeypatch):
    for module, call, extra in (
        ("pandas", rb.summary, "tables"),
        (pyplot.__name__, type(coin).plot, "plot"),
    ):
        monkeypatch.setitem(sys.modules, module, None)
        with pytest.raises(rb.MissingExtraError, match=f"'{extra}'"):
            call(coin)


@pytest.mark.parametrize("finite", [False, True])
def test_plot_contains_the_curves(finite, ax):
    belief = rb.from_masses([1, 2, 1], [1, 1, 6]) if finite else rb.infer(known.means(), 1.0)
    assert belief.plot(ax, hypothesis=1) is ax and get_lines_by_label(ax)["hypothesis"][0, 0] == 1
    values, ratios = get_lines_by_label(ax.figure.axes[1])["ratio"]
    assert_allclose(ratios, belief.ratio(values), rtol=1e-3)


def test_plots_of_limits(coin, ax):
    rules = rb.bayes_rules(coin, [0.2, 0.01])
    lines = get_lines_by_label(rules.plot(ax, belief=coin))
    assert_allclose(lines["Bayes rule"], [rules.widths, rules.actions])
    assert_allclose(lines["MAP"][1], 0.56, atol=1e-4)
    regions = rb.loss_regions(coin, [0.2, 0.01])
    assert_allclose(regions.plot(ax).lines[-1].get_ydata(), regions.regions[1].intervals[0])


def test_plots_of_regression(ax):
    X, beta = 2 * np.eye(4)[:, :2], np.array([2.0, 0.3])
    lines = get_lines_by_label(rg.plot_risks(X, beta, 1, [1, 4], ax))
    assert_allclose(lines["ridge"][1], [(8 + 4.09) / 25, (8 + 16 * 4.09) / 64])
    assert_allclose(lines["g-prior"], lines["ridge"])
    lines = get_lines_by_label(rg.plot_constraints(X, X @ beta, 1, ax))
    assert_allclose(lines["lasso"][:, 0], [1, 0], atol=1e-8)
    assert_allclose(lines["ridge"][:, 0], beta / np.linalg.norm(beta))
