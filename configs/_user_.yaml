# Stands in for the user's own configuration file, where there is none.
