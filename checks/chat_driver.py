"""Drives the chat crate's `inspect` example, and makes tokenizers for bare templates."""

import json
import re
import subprocess
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

# The tags that real vocabularies hold as one token each.
SPECIAL = re.compile(
    r"<[|｜][^\s<>]+>|<[a-z_]+\|>|\[/?[A-Z_]{3,}\]|<(?:start|end)_of_[a-z]+>|<image>"
    r"|\]~!?b[\[\]]|\[e~\[|<SPECIAL_\d+>"
)
PLAIN = re.compile(r"</?(?:think|(?:minimax:)?tool_call|tool_response|arg_key|arg_value)>")
ALWAYS = "<|tool_call_start|> <|tool_call_end|> <|python_tag|>"


class Inspector:
    """A running `inspect`, which answers each JSON line with one."""

    def __init__(self, binary: str) -> None:
        self.process = subprocess.Popen(
            [binary], stdin=subprocess.PIPE, stdout=subprocess.PIPE, encoding="utf-8"
        )

    def ask(self, folder: Path, **request: Any) -> dict[str, Any]:
        assert self.process.stdin and self.process.stdout
        print(json.dumps({"folder": str(folder), **request}), file=self.process.stdin, flush=True)
        answer: dict[str, Any] = json.loads(self.process.stdout.readline())
        assert "error" not in answer, answer["error"]
        return answer

    def close(self) -> None:
        self.process.communicate()


def byte_tokenizer() -> Tokenizer:
    """One token for each byte, and no others."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: at for at, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def write_model(template: str, folder: Path) -> None:
    """Writes `template` and a tokenizer of single bytes and the template's own tags."""
    tokenizer = byte_tokenizer()
    special = sorted({"<s>", "</s>", *SPECIAL.findall(f"{template} {ALWAYS}")})
    tokenizer.add_special_tokens([AddedToken(tag, normalized=False) for tag in special])
    tokenizer.add_tokens(sorted(set(PLAIN.findall(template))))
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"bos_token": "<s>", "eos_token": "</s>", "tokenizer_class": "TokenizersBackend"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
