"""`tst report`: compare runs with their baselines."""
