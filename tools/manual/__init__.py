"""Builds the manual as a web site, with a reference that is generated from the code. tools/docs runs it."""
