"""The formats whose records name a schema in a registry. A dialect is imported only when it is used."""
