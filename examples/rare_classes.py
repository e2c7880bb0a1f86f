"""Rare classes: a wrapped classifier, and a small network trained on the prior-based loss.

Data: scikit-learn's copy of Alpaydin and Kaynak's handwritten digits (UCI, 1998). The classes are
the digit 8, the digit 9 and all the rest. Only the middle rows of each image are shown to the
classifiers, so that they make some errors.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import recall_score

import rbjax as rb

images, digits = load_digits(return_X_y=True)
X, y = images[:, 24:40] / 16, np.maximum(digits - 7, 0)
X, X_new, y, y_new = X[:1200], X[1200:], y[:1200], y[1200:]


def logits_of(weights, X):
    return jnp.tanh(X @ weights["hidden"] + weights["shift"]) @ weights["out"] + weights["bias"]


@jax.jit
def trained(eta):
    """With η = 1 the loss is plain cross-entropy."""
    keys, optimiser = jax.random.split(jax.random.key(0)), optax.adamw(0.02, weight_decay=0.5)
    weights = {
        "hidden": jax.random.normal(keys[0], (16, 12)) / 4,
        "shift": jnp.zeros(12),
        "out": jax.random.normal(keys[1], (12, 3)) / 4,
        "bias": jnp.zeros(3),
    }

    def loss(weights):
        return rb.prior_cross_entropy(logits_of(weights, X), y, np.bincount(y), eta).mean()

    def step(_, state):
        weights, memory = state
        updates, memory = optimiser.update(jax.grad(loss)(weights), memory, weights)
        return optax.apply_updates(weights, updates), memory

    return jax.lax.fori_loop(0, 300, step, (weights, optimiser.init(weights)))[0]


wrapped = rb.sklearn.RelativeBeliefClassifier(LogisticRegression())
predictions = {
    "logistic regression": LogisticRegression().fit(X, y).predict(X_new),
    "  by relative belief": wrapped.fit(X, y).predict(X_new),
    "network, cross-entropy": logits_of(trained(1.0), X_new).argmax(1),
    "  prior-based loss": logits_of(trained(0.0), X_new).argmax(1),
}
errors = {name: 1 - recall_score(y_new, p, average=None) for name, p in predictions.items()}
print(f"{'Error rates':24}  rest      8      9    sum")
for name, rates in errors.items():
    print(f"{name:23}", *(f"{rate:6.3f}" for rate in (*rates, rates.sum())))
