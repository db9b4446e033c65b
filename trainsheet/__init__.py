"""The `trainsheet` command. In a wheel, the scripts, common/ and data/ are installed inside this package."""
