"""`maxqwen serve`: the native engine behind HTTP, for trainers and OpenAI clients."""
