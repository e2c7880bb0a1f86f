"""The switch for the rewrites that only save time."""

import os

# Read once, since compiled kernels would outlive a change.
REWRITES_ENABLED = not os.environ.get("RBJAX_DISABLE_REWRITES")

# Arrays with fewer elements are not worth a rewrite.
MIN_REWRITTEN_SIZE = 16
