"""Flag parsing and the support code that the commands share."""
