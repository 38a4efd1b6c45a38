"""From users' files and tables to checked, encoded arrays."""
