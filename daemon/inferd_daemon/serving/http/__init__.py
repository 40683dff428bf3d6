"""The HTTP front: KServe's REST protocol, OpenAI's embeddings and Cohere's rerank."""
