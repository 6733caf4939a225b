"""C values as Python holds them, and Python values as C gets them."""
