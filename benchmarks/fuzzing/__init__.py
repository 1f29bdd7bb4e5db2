"""Fuzzes the parsers that this project wrote. It needs `pip install atheris`."""
