"""`fitted_priors_` against priors that are known in closed form, or measured on pure noise."""

import numpy as np
import pytest
import sklearn
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.base import BaseEstimator, ClassifierMixin, clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.ensemble import BaggingClassifier, RandomForestClassifier, VotingClassifier
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score, pairwise_distances
from sklearn.model_selection import GridSearchCV, GroupKFold
from sklearn.naive_bayes import ComplementNB, GaussianNB, MultinomialNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from rbjax.sklearn import RelativeBeliefClassifier

RNG = np.random.default_rng(0)
CLASS_FRACTIONS, GIVEN_PRIORS, EQUAL = np.array([0.7, 0.2, 0.1]), [0.2, 0.3, 0.5], np.full(3, 1 / 3)
Y = np.repeat([0, 1, 2], [420, 120, 60])
X, X_TEST = 6 + RNG.normal(size=(2, 600, 2)) + np.array([[0, 0], [1.5, 0], [0, 1.5]])[Y]
WEIGHTS = np.array([4.0, 1.0, 2.0])[Y] * RNG.uniform(0.5, 1.5, 600)
BALANCED = LogisticRegression(class_weight="balanced")


class Undersampler(ClassifierMixin, BaseEstimator):
    """Keeps a third of class 0, which no parameter or attribute shows."""

    def fit(self, X, y):
        is_kept = (y > 0) | (np.arange(len(y)) % 3 == 0)
        self.model_, self.classes_ = GaussianNB().fit(X[is_kept], y[is_kept]), np.unique(y)
        return self

    def predict_proba(self, X):
        return self.model_.predict_proba(X)


def build_search():
    grid = {"class_weight": [None, {0: 0.2 / 0.7, 1: 0.3 / 0.2, 2: 0.5 / 0.1}]}
    return GridSearchCV(LogisticRegression(), grid, cv=2, scoring="balanced_accuracy")


@pytest.mark.parametrize(
    ("estimator", "expected", "rtol"),
    [
        (make_pipeline(StandardScaler(), GaussianNB(priors=GIVEN_PRIORS)), GIVEN_PRIORS, 1e-9),
        (LinearDiscriminantAnalysis(priors=GIVEN_PRIORS), GIVEN_PRIORS, 1e-9),
        (MultinomialNB(fit_prior=False), EQUAL, 1e-9),
        (ComplementNB(), EQUAL, 1e-9),
        (CalibratedClassifierCV(GaussianNB(priors=GIVEN_PRIORS), cv=2), CLASS_FRACTIONS, 1e-9),
        (FrozenEstimator(clone(BALANCED).fit(X_TEST, Y)), EQUAL, 0.1),
        (make_pipeline(StandardScaler(), build_search()), GIVEN_PRIORS, 1e-9),
        (VotingClassifier([("search", build_search())], voting="soft"), GIVEN_PRIORS, 0.05),
        (Undersampler(), np.array([140, 120, 60]) / 320, 0.1),
    ],
)
def test_priors_known_in_closed_form(estimator, expected, rtol):
    assert_allclose(RelativeBeliefClassifier(estimator).fit(X, Y).fitted_priors_, expected, rtol)


@pytest.mark.parametrize(
    "estimator",
    [
        BALANCED,
        RandomForestClassifier(10, min_samples_leaf=30, class_weight="balanced", random_state=0),
        RandomForestClassifier(10, class_weight="balanced", random_state=0),
        BaggingClassifier(BALANCED, 4, random_state=0),
        VotingClassifier([("a", BALANCED), ("b", GaussianNB())], voting="soft"),
    ],
)
def test_weighted_priors_match_predictions_on_noise(estimator):
    train_noise, test_noise = np.random.default_rng(1).normal(size=(2, 600, 2))
    reference = clone(estimator).fit(train_noise, Y, sample_weight=WEIGHTS)
    classifier = RelativeBeliefClassifier(estimator).fit(X, Y, WEIGHTS)
    assert_allclose(classifier.fitted_priors_, reference.predict_proba(test_noise).mean(0), 0.25)
    assert balanced_accuracy_score(Y, classifier.predict(X_TEST)) > 0.55


def test_sparse_text_and_precomputed_inputs():
    documents = [" ".join(f"w{round(2 * value)}" for value in row) for row in X]
    for estimator, features, expected in [
        (make_pipeline(CountVectorizer(), MultinomialNB(fit_prior=False)), documents, EQUAL),
        (ComplementNB(), sparse.coo_matrix(X), EQUAL),
        (KNeighborsClassifier(25, metric="precomputed"), pairwise_distances(X), CLASS_FRACTIONS),
    ]:
        classifier = RelativeBeliefClassifier(estimator).fit(features, Y)
        assert_allclose(classifier.fitted_priors_, expected, rtol=0.1)


@pytest.mark.parametrize("is_routed", [False, True])
def test_fit_parameters_reach_the_refits(is_routed):
    with sklearn.config_context(enable_metadata_routing=is_routed):
        forest = RandomForestClassifier(10, random_state=0)
        if is_routed:
            forest.set_fit_request(sample_weight=True).set_score_request(sample_weight=False)
        search = GridSearchCV(forest, {"min_samples_leaf": [30]}, cv=GroupKFold(2))
        classifier = RelativeBeliefClassifier(search).fit(X, Y, WEIGHTS, groups=np.arange(600) % 2)
    assert_allclose(classifier.fitted_priors_, np.bincount(Y, WEIGHTS) / WEIGHTS.sum(), rtol=0.2)


def test_logistic_regression_is_fitted_once():
    class CountingClassifier(LogisticRegression):
        def fit(self, X, y):
            row_counts.append(len(y))
            return super().fit(X, y)

    row_counts = []
    RelativeBeliefClassifier(CountingClassifier(class_weight="balanced")).fit(X, Y)
    assert row_counts == [600]
