"""All SQL: the schema, and one function for each transition."""
