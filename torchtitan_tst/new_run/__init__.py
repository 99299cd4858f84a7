"""`tst init`: propose a first run for some data, and write its config."""
