"""Forecasting the readings of a network of sensors."""
