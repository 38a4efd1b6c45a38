"""What reaches disk, and how."""
