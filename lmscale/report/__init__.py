"""Tables, plots and the HTML page, computed from an experiment's files alone."""
