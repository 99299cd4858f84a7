"""`tst sweep`: turn a grid into runs, and train them."""
