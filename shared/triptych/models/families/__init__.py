"""One module or package for each family. `registry` lists them."""
