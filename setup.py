"""For `python setup.py ...` and old installers; the metadata is in pyproject.toml."""

from setuptools import setup

setup()
