"""`tst doctor`: check a machine or an allocation before a run spends time on it."""
