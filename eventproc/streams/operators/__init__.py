"""What the steps of the DSL do with each record."""
