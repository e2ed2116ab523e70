"""Drop-ins for other libraries. Only the package's public names import these."""
