"""Losses in the call forms of other packages. `import wcl_fast` loads none of this."""
