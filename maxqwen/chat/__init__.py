"""Tokenizers and chat templates from a Hugging Face folder, without the seconds that importing transformers takes."""

from maxqwen.chat.quoting import unquote
from maxqwen.chat.tokenizer import TOKENIZER_FILES, Tokenizer, load_tokenizer

__all__ = ["TOKENIZER_FILES", "Tokenizer", "load_tokenizer", "unquote"]
