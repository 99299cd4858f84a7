"""`tst tune`: find the fastest settings of a run that leave its maths alone."""
