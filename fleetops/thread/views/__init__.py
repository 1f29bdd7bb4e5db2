"""The thread's views: public pages, and the forms that add to the record."""
