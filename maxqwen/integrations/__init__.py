"""maxqwen with other systems."""
