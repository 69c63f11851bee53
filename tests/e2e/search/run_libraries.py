"""Prints what sentence-transformers computes, and what Cohere's client gets from a server, as JSON."""

import json
import sys

import cohere
from sentence_transformers import CrossEncoder, SentenceTransformer

url, reranker, embedders, texts = json.loads(sys.argv[1])
results = {name: SentenceTransformer(name).encode(texts).tolist() for name in embedders}
results[reranker] = CrossEncoder(reranker).predict([(texts[1], text) for text in texts]).tolist()
for name, client_class in [("v1", cohere.Client), ("v2", cohere.ClientV2)]:
    client = client_class(api_key="unused", base_url=url)
    response = client.rerank(model=reranker, query=texts[1], documents=texts[:-1], top_n=1)
    results[name] = [result.index for result in response.results]
print(json.dumps(results))
