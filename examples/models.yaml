defaults:
  destination: your-name/{name}-{recipe}

models:
  - source: sentence-transformers/all-MiniLM-L6-v2
    recipes: [int8-dynamic, pq-4bit]
    require: [cosine>=0.98]
  - source: HuggingFaceTB/SmolLM2-135M-Instruct
    require: [kl<=0.02, speedup>=1]
