"""From a config file and its overrides to typed settings, one set for each run of a sweep."""
