"""What you do with runs."""
