"""The pages. Each URL's rule, in urls.py, has been applied before its view runs."""
