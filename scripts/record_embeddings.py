#!/usr/bin/env python3
"""Records sentence-transformers' vectors and scores for real models, which `checks/` compares with.

scripts/record_embeddings.py > checks/embedding_answers.json
"""

import json

import sentence_transformers
import torch

EMBEDDERS = [
    "sentence-transformers/all-MiniLM-L6-v2",
    "intfloat/e5-small-v2",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
]
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY = "How hot does a kiln get?"
TEXTS = [
    "Stoneware is fired in a kiln at about 1,200 °C.",
    "  Die Glasur schmilzt früh.\n\nПечь остывает всю ночь. ",
    "窯は一晩かけて冷えます。 الطين يجف ببطء 🔥",
    # Past every model's length, so that it is cut.
    "The potter wedges the clay, centres it and pulls up a wall. " * 50,
]

vectors = {
    name: sentence_transformers.SentenceTransformer(name).encode(TEXTS, normalize_embeddings=True)
    for name in EMBEDDERS
}
reranker = sentence_transformers.CrossEncoder(RERANKER, activation_fn=torch.nn.Identity())
answers = {
    "computed_by": f"sentence-transformers {sentence_transformers.__version__}",
    "query": QUERY,
    "texts": TEXTS,
    "vectors": {name: rows.astype(float).round(5).tolist() for name, rows in vectors.items()},
    "logits": {RERANKER: reranker.predict([(QUERY, text) for text in TEXTS]).tolist()},
}
print(json.dumps(answers, separators=(",", ":")))
