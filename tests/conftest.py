import gc
import os

os.environ.setdefault(
    "OPENBLAS_NUM_THREADS", "1"
)  # idle threads would spin on another worker's core

import jax
import pytest

from rbjax.sampling import hmc

# Most programs here run once, so optimising them would be most of their cost.
FAST_COMPILE_FLAGS = (
    "--xla_backend_optimization_level=0"
    " --xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters=true"
)
os.environ.setdefault("XLA_FLAGS", FAST_COMPILE_FLAGS)
jax.config.update("jax_traceback_in_locations_limit", 0)
gc.set_threshold(200_000, 50)  # collections take a third of the time of tracing
# The sampler's kernel is the exception: it runs hundreds of times.
hmc._run_chains = jax.jit(hmc._run_chains, compiler_options={"xla_backend_optimization_level": 2})


@pytest.fixture
def float64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def compilations():
    """Yield a list that gets one entry for each compilation."""
    events = []

    def record_compilation(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(record_compilation)
    yield events
    jax.monitoring.unregister_event_duration_listener(record_compilation)
