"""The dashboards' views. Each URL's access rule, in urls.py, is applied before its view runs."""
