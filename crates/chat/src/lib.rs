//! Internal to Kiln: tokenizers, chat templates, output parsers and grammars.
