"""The integer program, in CP-SAT and as a MILP. Private."""
