"""The parts of taper.nn.functional that are more than an operator."""
