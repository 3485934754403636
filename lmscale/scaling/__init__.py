"""Parameter and FLOP accounting, scaling laws and forecasts."""
