"""Moves a worker into its model's own Python environment, which `EXECUTION_ENV_PATH` names."""
