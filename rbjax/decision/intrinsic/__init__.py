"""The intrinsic loss, and the divergences and constrained minimisation that define it."""
