"""Metadata is in pyproject.toml; this file puts configs/ inside the installed package."""

from setuptools import find_packages, setup

setup(
    packages=[*find_packages(include=["sunet*"]), "sunet.configs", "sunet.configs.ablations"],
    package_dir={"sunet.configs": "configs"},
    package_data={"": ["*.yaml", "*.html", "py.typed"]},
)
