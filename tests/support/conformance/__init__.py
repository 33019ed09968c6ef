"""Taper against PyTorch's own descriptions of its operators, `op_db`. docs/coverage.md has the method."""
