"""Tokenizers and chat templates from a Hugging Face folder, without the seconds that importing transformers takes."""

from maxqwen.chat.quoting import unquote
from maxqwen.chat.renderer import TOKENIZER_FILES, Renderer, load_renderer

__all__ = ["TOKENIZER_FILES", "Renderer", "load_renderer", "unquote"]
