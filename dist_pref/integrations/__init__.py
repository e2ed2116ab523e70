"""Drop-in replacements for parts of other libraries. The trainer imports none of them."""
