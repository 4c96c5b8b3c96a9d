"""`rollout.engine=remote`: sampling on `maxqwen serve` processes, and the protocol that both ends speak."""
