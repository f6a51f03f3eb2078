"""CPU time against other libraries, in the same run."""
