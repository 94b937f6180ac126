description: Product quantization at 2 bits a weight. The smallest; it suits embedding models, and hurts small language models.
extends: pq-4bit
options: {block: 4}
expect: [cosine>=0.7, kl<=1.5, correlation>=0.7]
