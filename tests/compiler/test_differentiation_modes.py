"""Models with operations that JAX differentiates in one mode, or in neither."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.ode import odeint
from scipy import stats

import rbjax as rb
from rbjax.model.structure import build_problem

COUNTS = np.array([3.0, 1.0, 4.0, 2.0])


def call_on_host(function, x):
    result = jax.ShapeDtypeStruct(x.shape, x.dtype)
    return jax.pure_callback(function, result, x, vmap_method="broadcast_all")


def compute_exp_on_host(x):
    return call_on_host(np.exp, x)


def define_reverse_rule(compute_exp):
    function = jax.custom_vjp(lambda x: compute_exp(x))
    function.defvjp(lambda x: (function(x), x), lambda x, g: (g * compute_exp(x),))
    return function


def compute_exp_in_loop(x):
    def square(state):
        return state[0] + 1, state[1] ** 2

    return jax.lax.while_loop(lambda state: state[0] < 2, square, (0, jnp.exp(x / 4)))[1]


def compute_exp_by_ode(x):
    times = jnp.arange(2.0)
    return odeint(lambda y, _, x: x * y, 1.0, times, x, rtol=1e-10, atol=1e-10)[1]


compute_exp_with_first_derivative = jax.custom_jvp(compute_exp_on_host)
compute_exp_with_first_derivative.defjvps(lambda t, _, x: t * compute_exp_on_host(x))


def build_model(compute_exp):
    """Return Poisson counts with a Gamma(2, 1) prior on their rate, as a model of its log."""
    return rb.Model(lambda u: 2 * u - jnp.exp(u), lambda u, y: y * u - compute_exp(u), 0.0)


@pytest.mark.parametrize(
    "compute_exp, expected_modes",
    [
        (jnp.exp, (True, True)),
        (define_reverse_rule(jnp.exp), (False, True)),
        (define_reverse_rule(compute_exp_on_host), (False, True)),
        (compute_exp_in_loop, (True, False)),
        (compute_exp_on_host, (False, False)),
        (compute_exp_with_first_derivative, (True, True)),
        (lambda u: jnp.exp(u) * compute_exp_in_loop(0 * jax.lax.stop_gradient(u)), (True, True)),
    ],
)
def test_the_posterior_has_a_gradient_and_a_hessian(float64, compute_exp, expected_modes):
    posterior = build_problem(build_model(compute_exp), COUNTS, None).posterior
    code = posterior.function.code
    assert (code.supports_forward_mode, code.supports_reverse_mode) == expected_modes
    x, rate = jnp.array([0.3]), np.exp(0.3)
    differentiate = jax.value_and_grad(posterior)
    (value, gradient), (slope, hessian) = jax.jit(lambda x: jax.jvp(differentiate, (x,), (x,)))(x)
    assert value == pytest.approx(12 * 0.3 - 5 * rate)
    np.testing.assert_allclose([gradient[0], slope / 0.3], 12 - 5 * rate, rtol=1e-6)
    np.testing.assert_allclose(hessian / 0.3, -5 * rate, rtol=1e-4)


def test_an_ode_has_a_reverse_mode_gradient(float64):
    posterior = build_problem(build_model(compute_exp_by_ode), COUNTS, None).posterior
    assert not posterior.function.code.supports_forward_mode
    gradient = jax.jit(jax.grad(posterior))(jnp.array([0.3]))
    np.testing.assert_allclose(gradient, 12 - 5 * np.exp(0.3), rtol=1e-6)


@pytest.mark.parametrize(
    "compute_exp, double", [(define_reverse_rule(jnp.exp), False), (compute_exp_on_host, True)]
)
def test_the_ratio_equals_the_conjugate_one(compute_exp, double):
    with np.errstate(over="ignore"):
        belief = rb.infer(build_model(compute_exp), COUNTS, double=double)
    expected = stats.gamma.logpdf(np.e, 12, scale=1 / 5) - stats.gamma.logpdf(np.e, 2)
    assert belief.log_ratio(1.0) == pytest.approx(expected, abs=1e-3)


def compute_exp_without_vmap_method(x):
    return jax.pure_callback(np.exp, jax.ShapeDtypeStruct(x.shape, x.dtype), x)


@pytest.mark.parametrize(
    "compute_exp", [compute_exp_with_first_derivative, jax.jit(compute_exp_without_vmap_method)]
)
def test_a_callback_keeps_float64_on_another_thread(compute_exp):
    """XLA runs a kernel of this size on its own threads, where `jax.enable_x64` does not apply."""
    exposures, points = np.linspace(-1, 1, 5000), np.array([[0.1], [0.7]])
    model = rb.Model(lambda u: -(u**2), lambda u, x: -compute_exp(u + x), 0.0)
    with jax.enable_x64(True):
        posterior = build_problem(model, exposures, None).posterior
        values, gradients = jax.jit(jax.vmap(jax.value_and_grad(posterior)))(points)
    totals = np.exp(points + exposures).sum(1, keepdims=True)
    np.testing.assert_allclose(values, (-(points**2) - totals)[:, 0], rtol=1e-13)
    np.testing.assert_allclose(gradients, -2 * points - totals, rtol=1e-8)
