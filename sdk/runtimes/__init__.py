"""One folder for each runtime. `backends` is their table, and `runner` says what each offers."""
