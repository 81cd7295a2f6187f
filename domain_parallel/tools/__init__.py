"""Tools to see a run before it is paid for, and to find out why one fails."""
