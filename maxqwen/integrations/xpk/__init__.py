"""Starts jobs on a GKE cluster, through xpk."""
