"""The schema-less dialect: from its text to a plan."""
