"""Generates with a saved model: from Python with `Sampler`, and over HTTP for trainers and OpenAI clients."""
