"""The classification rule, unknown prevalence, and the scikit-learn estimator."""

import jax
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import VotingClassifier
from sklearn.linear_model import LogisticRegression, Perceptron
from sklearn.model_selection import GridSearchCV
from sklearn.naive_bayes import BernoulliNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.tree import DecisionTreeClassifier
from sklearn.utils.estimator_checks import check_estimator

import rbjax as rb
from rbjax.sklearn import RelativeBeliefClassifier

PRIORS = np.array([0.9, 0.08, 0.02])
TABLE = np.array([[0.9, 0.1], [0.5, 0.5], [0.2, 0.8]])  # [class, negative or positive]
LABELS = np.array(["common", "rare", "rarest"])
COUNTS = np.rint(1000 * PRIORS[:, None] * TABLE).astype(int).ravel()
RESULTS = [[0], [100]]  # far apart, so that logistic regression's penalty is negligible
X, Y = np.tile(RESULTS, (3, 1)).repeat(COUNTS, 0), LABELS.repeat(2).repeat(COUNTS)


def sum_error_rates(actions):
    return (TABLE * (actions != np.arange(3)[:, None])).sum()


def test_prior_is_corrected_once():
    logits, balanced = np.log(TABLE.T * PRIORS), np.log(TABLE.T)
    assert sum_error_rates(rb.classify(logits, PRIORS)) == pytest.approx(1.3)
    assert sum_error_rates(rb.classify(logits, PRIORS, eta=1)) == pytest.approx(2)
    assert sum_error_rates(rb.classify(balanced, PRIORS)) == pytest.approx(2)
    corrected = rb.classify(balanced, PRIORS, fitted_priors=[1, 1, 1])
    assert sum_error_rates(corrected) == pytest.approx(1.3)
    ratios = TABLE.T / (PRIORS @ TABLE)[:, None]
    assert_allclose(np.exp(rb.class_log_ratios((logits + 1e4).tolist(), [90, 8, 2])), ratios)


@pytest.mark.parametrize("eta", [0, 0.1, 1])
def test_rule_is_the_bayes_rule(eta):
    rng = np.random.default_rng(0)
    prior, posteriors = rng.dirichlet(np.ones(5)), rng.dirichlet(np.ones(5), 30)
    risks = posteriors @ ((1 - np.eye(5)) / np.maximum(eta, prior)[:, None])
    assert_array_equal(rb.classify(pd.DataFrame(np.log(posteriors)), prior, eta), risks.argmin(1))


def test_rule_under_transforms():
    logits = np.r_[np.log(TABLE.T * PRIORS), [[0, np.nan, 0]]]
    assert_array_equal(jax.jit(jax.vmap(rb.classify, (0, None)))(logits, PRIORS), [0, 2, -1])
    derivative = jax.jit(jax.grad(lambda z: rb.class_log_ratios(z, PRIORS)[1]))(logits[0])
    assert_allclose(derivative, np.eye(3)[1] - special.softmax(logits[0]), 1e-5)


@pytest.mark.parametrize(
    "beta, map_rates, lrse_rates",
    [
        (1, (0.21581, 0.21581), (0.21581, 0.21581)),
        (14, (0.00227, 0.95220), (0.27704, 0.28657)),
        (32, (0.00012, 0.99470), (0.28967, 0.29826)),
        (100, (0.00000, 0.99993), (0.30106, 0.30525)),
    ],
)
def test_unknown_prevalence_table(beta, map_rates, lrse_rates):
    k = np.arange(11)
    # [class, k]: the new case's label is one more observation of the prevalence.
    probabilities = np.stack([stats.betabinom(10, 1 + c, beta + 1 - c).pmf(k) for c in (0, 1)])
    for eta, expected in [(1, map_rates), (0, lrse_rates)]:
        low, high = np.full(11, -20.0), np.full(11, 20.0)
        for _ in range(40):
            x = (low + high) / 2
            log_values = -0.5 * (x[:, None] - [0, 1]) ** 2
            case = rb.unknown_prevalence(log_values, np.c_[10 - k, k], dist.Beta(1.0, 1.0 * beta))
            low, high = np.where(rb.classify(*case, eta), [low, x], [x, high])
        rates = (probabilities * [stats.norm.sf(x), stats.norm.cdf(x - 1)]).sum(1)
        assert_allclose(rates, expected, atol=5e-6)
        # Which side of the threshold x falls on is all that matters, so the outcomes are finite.
        below = stats.norm.cdf(x - np.array([[0], [1]]))
        experiment = rb.Experiment.from_table(
            [beta, 1], np.c_[probabilities * below, probabilities * (1 - below)]
        )
        result = rb.prior_risk(experiment, rb.PriorLoss(eta))
        assert_allclose(result.error_rates, expected, atol=5e-6)


def test_dirichlet_prevalence_against_draws():
    alpha, counts, densities = np.array([4.0, 1, 0.5]), np.array([2, 0, 1]), np.array([1, 2, 5])
    proportions = np.random.default_rng(0).dirichlet(alpha, 200_000)
    posterior = (proportions**counts).prod(1) @ proportions * densities
    for prior in (alpha.tolist(), dist.Dirichlet(alpha)):
        case = rb.unknown_prevalence(np.log(densities), counts, prior)
        expected = posterior / posterior.sum() / proportions.mean(0)
        assert_allclose(np.exp(rb.class_log_ratios(*case)), expected, 0.02)


def test_check_estimator():
    results = check_estimator(RelativeBeliefClassifier(LogisticRegression()), on_skip=None)
    assert sum(result["status"] == "passed" for result in results) > 50


def build_logistic(**options):
    return LogisticRegression(solver="newton-cholesky", tol=1e-8, **options)


BALANCED = build_logistic(class_weight="balanced")
ESTIMATORS = {
    "plain": build_logistic(),
    "balanced": BALANCED,
    "class weights": build_logistic(class_weight={"rare": 3, "rarest": 200}),
    "balanced tree": DecisionTreeClassifier(class_weight="balanced"),
    "pipeline": make_pipeline(FunctionTransformer(), BALANCED),
    "search": GridSearchCV(build_logistic(), {"class_weight": ["balanced"]}, cv=2),
    "given prior": BernoulliNB(alpha=1e-9, class_prior=[0.2, 0.3, 0.5]),
    "ensemble": VotingClassifier([("only", BALANCED)], voting="soft"),
    "wrapped twice": RelativeBeliefClassifier(build_logistic()),
}


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("name", ESTIMATORS)
def test_no_classifier_is_corrected_twice(name, weighted):
    weights = np.where(Y == "rare", 2.5, 1) if weighted else None
    fitted = rb.sklearn.RelativeBeliefClassifier(ESTIMATORS[name]).fit(X, Y, weights)
    assert_array_equal(fitted.predict(RESULTS), ["common", "rarest"])
    assert_allclose(fitted.predict_proba(RESULTS), (TABLE / TABLE.sum(0)).T, atol=1e-3)


def test_calibration_undoes_balancing():
    fitted = RelativeBeliefClassifier(CalibratedClassifierCV(BALANCED, cv=2)).fit(X, Y)
    assert_allclose(fitted.fitted_priors_, PRIORS)


def test_eta_weights_and_priors():
    rows, labels = pd.DataFrame({"test": [0, 100] * 3}), pd.Series(LABELS.repeat(2))
    for eta, positive in [(0, "rarest"), (0.05, "rare"), (1, "common")]:
        fitted = RelativeBeliefClassifier(BALANCED, eta=eta).fit(rows, labels, COUNTS.tolist())
        assert_array_equal(fitted.predict(rows[:2]), ["common", positive])
    priors = {"rarest": 1, "rare": 8, "common": 1}
    fitted = RelativeBeliefClassifier(build_logistic(), priors=priors).fit(X, Y)
    expected = TABLE.T / ([0.1, 0.8, 0.1] @ TABLE)[:, None]
    assert_allclose(np.exp(fitted.predict_log_ratio(RESULTS)), expected, 1e-3)
    zero_weight_fit = RelativeBeliefClassifier().fit(X, Y, Y != "rarest")
    assert_array_equal(zero_weight_fit.predict(RESULTS), ["common", "rare"])


INVALID_CALLS = {
    "each of 3 classes": lambda: rb.classify([0, 1, 2], [0.5, 0.5]),
    "NaN or": lambda: rb.classify([0, np.nan], [1, 1]),
    "not negative": lambda: rb.classify([0, 1], [2, -1]),
    "rules out every class": lambda: rb.classify([0, -np.inf], [0, 1]),
    "fitted prior of zero": lambda: rb.classify([0, 1], [1, 1], fitted_priors=[1, 0]),
    "must be positive": lambda: rb.unknown_prevalence([0, 0], [1, 1], [0, 1]),
    "do not match": lambda: rb.unknown_prevalence(np.zeros((3, 2)), np.ones((4, 2)), [1, 1]),
    "eta must be": lambda: RelativeBeliefClassifier(eta=-1).fit(X, Y),
    "with predict_proba": lambda: RelativeBeliefClassifier(Perceptron()).fit(X, Y),
    "does not take sample_weight": lambda: RelativeBeliefClassifier(KNeighborsClassifier()).fit(
        X, Y, np.ones(len(Y))
    ),
    "no entry for": lambda: RelativeBeliefClassifier(priors={"rare": 1}).fit(X, Y),
    "fitted_priors must be": lambda: RelativeBeliefClassifier(fitted_priors="equal").fit(X, Y),
    "contains NaN": lambda: RelativeBeliefClassifier().fit(X * np.nan, Y),
}


@pytest.mark.parametrize("message", INVALID_CALLS)
def test_invalid_input_raises(message):
    with pytest.raises(rb.InputError, match=message):
        INVALID_CALLS[message]()
