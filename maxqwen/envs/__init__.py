"""Environments: the protocol that users' tasks follow, how their code is run, and the maths grader."""
