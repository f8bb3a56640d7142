"""Turns runs into tables and plots."""
