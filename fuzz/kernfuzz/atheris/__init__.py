"""Atheris as a driver: recipes chosen by the coverage of the Python around a kernel."""
