"""Model families, built from one transformer stack. `registry` lists them and `family` says what one is."""
