"""Jobs on a GKE cluster, through xpk."""
