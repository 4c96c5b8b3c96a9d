"""The two file formats that map text to ids: tokenizer.json and SentencePiece's tokenizer.model."""

import itertools
import re
from typing import Any, Protocol

from etils import epath

from maxqwen import files
from maxqwen.errors import UserError

type AddedTokens = dict[int, dict[str, Any]]  # By id, as in tokenizer_config.json's added_tokens_decoder.


class Vocabulary(Protocol):
    size: int

    def encode(self, text: str) -> list[int]: ...
    def decode(self, ids: list[int]) -> str: ...
    def token_id(self, token: str) -> int | None: ...


class JsonVocabulary:
    def __init__(self, path: epath.Path, added: AddedTokens) -> None:
        import tokenizers

        text = files.read_text(path)
        try:
            self._tokenizer = tokenizers.Tokenizer.from_str(text)
        except Exception as error:  # The library raises nothing more specific.
            raise UserError(f"{path} is damaged or cut off: {error}") from None
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        # tokenizer_config.json may define tokens that tokenizer.json lacks.
        for token_id, token in sorted(added.items()):
            options = {name: token[name] for name in ("lstrip", "rstrip", "normalized", "special") if name in token}
            self._tokenizer.add_tokens([tokenizers.AddedToken(token["content"], **options)])
            if self.token_id(token["content"]) != token_id:
                raise UserError(
                    f"{path} does not fit tokenizer_config.json: {token['content']} has the id "
                    f"{self.token_id(token['content'])} in the first and {token_id} in the second"
                )
        last_added = max(self._tokenizer.get_added_tokens_decoder(), default=-1)
        self.size = max(self._tokenizer.get_vocab_size(with_added_tokens=False), last_added + 1)

    def encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False).ids

    def decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=False)

    def token_id(self, token: str) -> int | None:
        return self._tokenizer.token_to_id(token)


class SentencePieceVocabulary:
    """SentencePiece neither reads nor writes control tokens as text, so they are split off around it."""

    def __init__(self, path: epath.Path, added: AddedTokens, settings: dict[str, Any]) -> None:
        import sentencepiece
        from google.protobuf.message import DecodeError
        from sentencepiece import sentencepiece_model_pb2

        model = sentencepiece_model_pb2.ModelProto()  # type: ignore[attr-defined]
        with files.reading(path):
            content = path.read_bytes()
        try:
            model.ParseFromString(content)
            prefix = settings.get("add_prefix_space")
            self._adds_prefix = model.normalizer_spec.add_dummy_prefix if prefix is None else prefix
            self._keeps_spaces = not model.normalizer_spec.remove_extra_whitespaces
            model.normalizer_spec.add_dummy_prefix = True
            self._prefixing = sentencepiece.SentencePieceProcessor(model_proto=model.SerializeToString())
            model.normalizer_spec.add_dummy_prefix = False
            self._plain = sentencepiece.SentencePieceProcessor(model_proto=model.SerializeToString())
            model.normalizer_spec.remove_extra_whitespaces = False
            self._decoder = sentencepiece.SentencePieceProcessor(model_proto=model.SerializeToString())
        except (DecodeError, RuntimeError):
            raise UserError(f"{path} is not a SentencePiece model, or is cut off") from None
        self._prefixes_every_part = bool(settings.get("legacy"))
        self._pieces = len(model.pieces)
        self._special_text = {
            index: piece.piece
            for index, piece in enumerate(model.pieces)
            if piece.type in (piece.CONTROL, piece.UNKNOWN, piece.USER_DEFINED)
        } | {token_id: token["content"] for token_id, token in added.items()}
        self._special_ids = {text: token_id for token_id, text in self._special_text.items()}
        longest_first = sorted(self._special_ids, key=len, reverse=True)
        self._splitter = re.compile(f"({'|'.join(map(re.escape, longest_first))})")
        self.size = max(self._pieces, max(self._special_text) + 1)
        ends = {"bos_token": self._plain.bos_id(), "eos_token": self._plain.eos_id()}
        self.named_tokens = {name: self._plain.id_to_piece(index) for name, index in ends.items() if index >= 0}

    def encode(self, text: str) -> list[int]:
        ids = []
        for position, part in enumerate(self._splitter.split(text)):
            if position % 2:
                ids.append(self._special_ids[part])
                continue
            wants_prefix = self._adds_prefix and (position == 0 or self._prefixes_every_part)
            has_prefix = self._keeps_spaces and part.startswith(" ")
            ids += (self._prefixing if wants_prefix and not has_prefix else self._plain).encode(part)
        return ids

    def decode(self, ids: list[int]) -> str:
        parts = []
        for special, run in itertools.groupby(ids, self._special_text.__contains__):
            if special:
                parts += [self._special_text[token_id] for token_id in run]
            else:
                parts.append(self._decoder.decode([token_id for token_id in run if token_id < self._pieces]))
        text = "".join(parts)
        return text.removeprefix(" ") if self._adds_prefix else text

    def token_id(self, token: str) -> int | None:
        if token in self._special_ids:
            return self._special_ids[token]
        token_id = self._plain.piece_to_id(token)
        return None if self._plain.is_unknown(token_id) else token_id
