"""The kinds of problem that a run can solve, one package each."""
