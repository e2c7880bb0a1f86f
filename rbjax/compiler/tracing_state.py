"""The parts of JAX's tracing state that have no stable interface."""

import jax
from jax.extend.core import get_opaque_trace_state

# A context manager that suspends the enclosing transforms, for code with concrete inputs.
evaluate_eagerly = jax.core.eval_context
# Returns a value that is equal only under the same stack of transforms.
get_trace_state = get_opaque_trace_state
