"""The data that the public pages show, for the site and the export alike."""
