"""The float model under conversion, with what every target needs of it: data, calibration and a baseline."""
