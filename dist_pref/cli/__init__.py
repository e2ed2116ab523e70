"""The `dist-pref` command."""
